"""What every request goes through: the key, the queue's limit, a thread, the form of errors, and the metrics."""

import asyncio
import hmac
import ipaddress
import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import prometheus_client as prometheus
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from engine.errors import WidebeamError
from engine.runtime.cancellation import CancellationScope
from engine.server.bodies import Refusal, limited, read_fields
from engine.server.fields import Fields
from engine.server.settings import ServerSettings

log = logging.getLogger(__name__)

_GONE = 499  # only for the metrics: nobody is there to be answered
_MOST_UPLOADS = 16  # recordings at once, since each holds many windows of sound
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


@dataclass(frozen=True)
class Endpoint:
    path: str
    answer: Callable[[Fields], Response]
    methods: tuple[str, ...] = ("POST",)
    decodes: bool = True  # so it counts against the queue, and runs on a thread of its own
    public: bool = False  # it needs no key
    uploads: bool = False


class Gate:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings, self._under_way = settings, 0
        self._threads = ThreadPoolExecutor(settings.max_requests, "widebeam-request")
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._answers = prometheus.Counter("widebeam_requests", "Requests", ["path", "status"], registry=registry)
        self._seconds = prometheus.Histogram(
            "widebeam_request_seconds", "Time to a successful answer", ["path"], buckets=_SECONDS, registry=registry
        )
        gauge = prometheus.Gauge("widebeam_requests_under_way", "Requests that wait or run", registry=registry)
        gauge.set_function(lambda: self._under_way)

    def routes(self, endpoints: Iterable[Endpoint]) -> list[Route]:
        def handler(endpoint: Endpoint) -> Callable[[Request], Awaitable[Response]]:
            return partial(self._handle, endpoint)

        return [Route(each.path, handler(each), methods=list(each.methods), name=each.path) for each in endpoints]

    async def _handle(self, endpoint: Endpoint, request: Request) -> Response:
        started = time.perf_counter()
        try:
            response = await self._answer(endpoint, request)
            self._seconds.labels(endpoint.path).observe(time.perf_counter() - started)
        except Exception as error:
            response = error_response(request, error)
        self._answers.labels(endpoint.path, response.status_code).inc()
        return response

    async def _answer(self, endpoint: Endpoint, request: Request) -> Response:
        settings = self.settings
        if settings.api_key is None and not _is_local(request.headers.get("host", "localhost")):
            raise Refusal(403, "a server without an API key answers only to localhost")  # a web page could lead here
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        key, values = key.strip() if scheme.lower() == "bearer" else "", {}
        if not endpoint.uploads:  # its body is small, and may hold the key
            values = await read_fields(limited(request, settings.max_body_kb << 10))
            key = str(values.pop("api_key", key))
        if settings.api_key is not None and not endpoint.public and not _same(key, settings.api_key):
            raise Refusal(401 if _is_openai(request) else 403, "the API key is missing or wrong")
        if not endpoint.decodes:
            return endpoint.answer(Fields(values, settings))
        if self._under_way >= min(settings.max_requests, _MOST_UPLOADS if endpoint.uploads else settings.max_requests):
            raise Refusal(429, "the server is full: try again shortly", {"Retry-After": "1"})
        self._under_way += 1
        try:
            if endpoint.uploads:
                values = await read_fields(limited(request, settings.max_audio_mb << 20), files=1)
            return await self._until_gone(request, partial(endpoint.answer, Fields(dict(values), settings)))
        finally:
            self._under_way -= 1
            for upload in (value for value in values.values() if isinstance(value, UploadFile)):
                await upload.close()

    async def _until_gone(self, request: Request, work: Callable[[], Response]) -> Response:
        """Once a body has been read, the only message that can follow is that the client has left."""
        scope = CancellationScope()
        answer = asyncio.get_running_loop().run_in_executor(self._threads, scope.run_function, work)
        gone = asyncio.ensure_future(request.receive())
        await asyncio.wait(list[asyncio.Future[Any]]([answer, gone]), return_when=asyncio.FIRST_COMPLETED)
        if answer.done():
            gone.cancel()
            return answer.result()
        scope.cancel_jobs()
        with suppress(Exception, asyncio.CancelledError):  # it counts against the queue until its thread is free
            await answer
        raise ClientDisconnect


def error_response(request: Request, error: Exception) -> Response:
    """The answer for an error, in the form of the protocol that the request's path belongs to."""
    headers = None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, WidebeamError):
        status, message = 400, str(error)
    elif isinstance(error, ClientDisconnect):
        status, message = _GONE, "the client has left"
    else:  # the error's own message is not used, since it could quote the user's text
        status, message = 500, "the server failed on this request"
        log.error(
            "A request raised %s at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
        )
    message = message[:2000].encode(errors="backslashreplace").decode()
    kind = "invalid_request_error" if status < 500 else "server_error"
    detailed = {"message": message, "type": kind, "param": None, "code": None}
    return JSONResponse({"error": detailed if _is_openai(request) else message}, status, headers)


def _same(given: str, key: str) -> bool:
    return hmac.compare_digest(given.encode(errors="backslashreplace"), key.encode(errors="backslashreplace"))


def _is_openai(request: Request) -> bool:
    return request.scope["path"].startswith("/v1/")


def _is_local(host_header: str) -> bool:
    try:
        host = urlsplit(f"//{host_header}").hostname or ""
        return host == "localhost" or host.endswith(".localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
