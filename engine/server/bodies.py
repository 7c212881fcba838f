"""Reading a request's fields, within the limits of size and time."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

PATIENCE = 30.0  # seconds in which each further megabyte of a body must arrive
_MOST_FIELDS = 2000


class Refusal(HTTPException):
    """The status, and a message for the client."""


class Typed(str):
    """A value from a form or a query, where a number or a list can only be written as text."""


def limited(request: Request, most: int) -> Request:
    """The request, with a body that is refused as soon as it proves too large or too slow."""
    too_large = Refusal(413, f"the request's body is over the limit of {most:,} bytes")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    received, started = 0, asyncio.get_running_loop().time()

    async def receive() -> Message:
        nonlocal received
        try:
            async with asyncio.timeout_at(started + PATIENCE * (1 + (received >> 20))):
                message = await request.receive()
        except TimeoutError:
            raise Refusal(408, "the request's body took too long to arrive") from None
        if (received := received + len(message.get("body", b""))) > most:
            raise too_large
        return message

    return Request(request.scope, receive)


async def read_fields(request: Request, files: int = 0) -> dict[str, Any]:
    """Those of the query, and of a body in JSON or as a form. A field that is null or left empty is absent."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    try:
        if kind == "multipart/form-data":
            fields = _gathered((await request.form(max_files=files, max_fields=_MOST_FIELDS)).multi_items())
        elif (body := await request.body()).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"[") or kind.endswith("json"):
            fields = json.loads(body or "{}")  # whatever its type says, since `curl -d` calls everything a form
        else:
            fields = _form(body)
        if not isinstance(fields, dict):
            raise Refusal(400, "the body must be a JSON object")
        fields = _form(request.scope["query_string"]) | fields
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the request is not valid JSON or a form in UTF-8: {error}") from None
    return {
        name: value for name, value in fields.items() if value is not None and (value != "" or name in ("q", "prompt"))
    }


def _form(encoded: bytes) -> dict[str, Any]:
    return _gathered(parse_qsl(encoded.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MOST_FIELDS))


def _gathered(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A name that is repeated has a list."""
    values: dict[str, list[Any]] = {}
    for name, value in pairs:
        values.setdefault(name.removesuffix("[]"), []).append(Typed(value) if isinstance(value, str) else value)
    return {name: each[0] if len(each) == 1 else each for name, each in values.items()}
