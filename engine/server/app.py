"""Putting the endpoints that suit a model together, and running them until a signal comes."""

import logging
import signal
import socket
import time
from typing import Any

import prometheus_client as prometheus
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from engine.server import completions, libretranslate
from engine.server.connections import HeaderTimeoutProtocol
from engine.server.gate import Endpoint, Gate, error_response
from engine.server.settings import ServerSettings
from engine.server.texts import TextModel
from engine.translator import Translator

_SPARE_CONNECTIONS = 1000  # beyond the queue's: those that are idle, or are still sending


def create(model: Any, name: str, defaults: dict[str, Any], settings: ServerSettings) -> Starlette:
    """The application for a `Translator` or a `Transcriber`. A request's own keywords are added to the `defaults`."""
    gate = Gate(settings)
    listed = {"object": "list", "data": [{"id": name, "object": "model", "created": int(time.time()), "owned_by": ""}]}

    def metrics(_: object) -> Response:
        return Response(prometheus.generate_latest(gate.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    endpoints = [
        Endpoint("/health", lambda _: JSONResponse({"status": "ok"}), ("GET",), decodes=False, public=True),
        Endpoint("/metrics", metrics, ("GET",), decodes=False),
        Endpoint("/v1/models", lambda _: JSONResponse(listed), ("GET",), decodes=False),
    ]
    if isinstance(model, Translator):
        text_model = TextModel(model, defaults, settings)
        endpoints.append(completions.endpoint(text_model, name))
        endpoints += () if model.info.decoder_only else libretranslate.endpoints(text_model)
    else:
        from engine.server import transcriptions  # a text model needs no audio extra

        endpoints += transcriptions.endpoints(model, defaults, settings)
    return Starlette(routes=gate.routes(endpoints), exception_handlers={HTTPException: error_response})


def server_for(application: Any, settings: ServerSettings) -> uvicorn.Server:
    """The uvicorn server. It keeps no access log, since a query can hold the user's text."""
    config = uvicorn.Config(
        application, access_log=False, log_level="error", lifespan="off", ws="none", server_header=False,
        log_config=None,  # applying uvicorn's would close every log handler in the process
        proxy_headers=False, http=HeaderTimeoutProtocol, limit_concurrency=settings.max_requests + _SPARE_CONNECTIONS,
    )  # fmt: skip
    return uvicorn.Server(config)


def run(application: Any, bound: socket.socket, settings: ServerSettings) -> None:
    """Serve until SIGTERM. Then take no more requests, answer those under way, and return."""
    for name in ("engine.pipeline", "engine.speech", "python_multipart"):  # their warnings can quote a user's text
        logging.getLogger(name).setLevel(logging.CRITICAL)
    server = server_for(application, settings)
    # Uvicorn sets its own handler, and raises the signal again once it has stopped.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    server.run([bound])
