"""CTranslate2 behind Starlette and Uvicorn, with a simple dynamic batcher.

Each of its workers takes whatever is waiting, up to a batch, as soon as it is free.
"""

import argparse
import asyncio
import socket

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from benchmarks.engines import CTranslate2, Spec
from benchmarks.servers import ALPHA, PROMPT

_GATHERING = 0.002  # seconds that a batch waits for company


async def serve(folder: str, precision: str, workers: int, batch: int) -> None:
    engine = CTranslate2(Spec("ctranslate2", folder, PROMPT, precision, workers=workers))
    waiting = asyncio.Queue[tuple[str, asyncio.Future[str]]]()

    async def work() -> None:
        while True:
            items = [await waiting.get()]
            await asyncio.sleep(_GATHERING)
            items += [waiting.get_nowait() for _ in range(min(batch - 1, waiting.qsize()))]
            texts = await asyncio.to_thread(engine.translate, [line for line, _ in items], 4, ALPHA, batch)
            for (_, answer), text in zip(items, texts, strict=True):
                answer.set_result(text.strip())

    async def translate(request: Request) -> JSONResponse:
        answer = asyncio.get_running_loop().create_future()
        waiting.put_nowait(((await request.json())["q"], answer))
        return JSONResponse({"translatedText": await answer})

    bound = socket.create_server(("127.0.0.1", 0))
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"Serving on http://127.0.0.1:{bound.getsockname()[1]}", flush=True)
    config = uvicorn.Config(Starlette(routes=[Route("/translate", translate, methods=["POST"])]), log_level="error")
    await asyncio.gather(uvicorn.Server(config).serve([bound]), *(work() for _ in range(workers)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, kind in (("folder", str), ("precision", str), ("workers", int), ("batch", int)):
        parser.add_argument(name, type=kind)
    asyncio.run(serve(**vars(parser.parse_args())))
