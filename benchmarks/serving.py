"""serve.py with t5-small: its speed beside one batched call and CTranslate2, and ten minutes of overload.

python -m benchmarks.serving speed [--precision int8]
python -m benchmarks.serving overload [--seconds 600]
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import ROOT, T5, corpus, save, timed
from benchmarks.engines import MAX_LEN
from benchmarks.servers import ALPHA, PROMPT, convert
from engine import Translator
from engine.checkpoints.hub import locate

SEARCH: dict[str, Any] = {"rule": "ctranslate2", "B": 4, "alpha": ALPHA, "max_len": MAX_LEN, "split_sentences": False}
CLIENTS = 32


class Process(NamedTuple):
    port: int
    pid: int

    def megabytes(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0]) / 1024

    async def post(self, body: bytes, claimed: int | None = None) -> tuple[int, Any]:
        """On a connection of its own. A client library would take more of the cores than this does."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            writer.write(
                b"POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
                % (claimed or len(body), body)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            size = int(head.lower().partition(b"content-length:")[2].split()[0])
            return int(head.split()[1]), json.loads(await reader.readexactly(size))
        finally:
            writer.close()

    async def translate(self, text: str | Sequence[str], **options: Any) -> tuple[int, Any]:
        status, answer = await self.post(json.dumps({"q": text} | SEARCH | options).encode())
        return status, answer.get("translatedText")


@contextmanager
def started(*arguments: object) -> Iterator[Process]:
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as child:
        assert child.stdout
        try:
            port = next(found for line in child.stdout if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))
            yield Process(int(port[1]), child.pid)
        finally:
            child.kill()


def ours(precision: str) -> Any:
    return started("serve.py", f"checkpoint={T5}", f"source_prefix={PROMPT}", f"precision={precision}", "port=0")


def percentiles(seconds: Sequence[float]) -> dict[str, float]:
    return {f"p{share}_ms": float(np.percentile(seconds, share)) * 1000 for share in (50, 99)}


def crowd(server: Process, lines: Sequence[str], clients: int) -> tuple[dict[str, float], list[str]]:
    """Each client sends its next line as soon as it has an answer."""
    waiting, texts, seconds = enumerate(lines), [""] * len(lines), []

    async def client() -> None:
        for index, line in waiting:
            start = time.perf_counter()
            texts[index] = (await server.translate(line))[1]
            seconds.append(time.perf_counter() - start)

    async def everyone() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    total = timed(lambda: asyncio.run(everyone()))[0]
    return {"sentences_per_second": len(lines) / total, **percentiles(seconds)}, texts


def speed(precision: str, count: int, repeats: int) -> dict[str, Any]:
    lines, trial, folder = corpus("news", count)[0], corpus("news2016", 64)[0], str(locate(T5))
    translator = Translator.load(T5, source_prefix=PROMPT, precision=precision)
    convert(folder)
    layouts = {}
    for layout in ((2, 8), (2, 16), (1, 32)):  # workers, and the most in a batch
        with started("-m", "benchmarks.serving_peer", folder, precision, *layout) as peer:
            crowd(peer, trial[:2], 2)
            layouts[layout] = crowd(peer, trial, CLIENTS)[0]["sentences_per_second"]
    best = max(layouts, key=layouts.__getitem__)
    with ExitStack() as stack:
        servers = {"widebeam": stack.enter_context(ours(precision))}
        servers["ctranslate2"] = stack.enter_context(started("-m", "benchmarks.serving_peer", folder, precision, *best))
        translator.translate(trial[:16], **SEARCH)
        for server in servers.values():
            crowd(server, trial[:16], 16)
        rounds: dict[str, list[dict[str, float]]] = {name: [] for name in ("one call", *servers)}
        for _ in range(repeats):
            seconds, expected = timed(lambda: translator.translate(lines, **SEARCH))
            rounds["one call"].append({"sentences_per_second": len(lines) / seconds})
            for name, server in servers.items():
                figures, texts = crowd(server, lines, CLIENTS)
                rounds[name].append(
                    figures | {"identical": np.mean([t == e.text for t, e in zip(texts, expected, strict=True)])}
                )
        alone: dict[str, list[float]] = {"python": [], "widebeam": []}
        for line in lines[:: len(lines) // 40]:
            time.sleep(0.01)
            alone["python"].append(timed(lambda: translator.translate([line], **SEARCH))[0])  # noqa: B023
            time.sleep(0.01)
            alone["widebeam"].append(crowd(servers["widebeam"], [line], 1)[0]["p50_ms"] / 1000)
    results: dict[str, Any] = {
        n: {key: np.median([r[key] for r in each]) for key in each[0]} for n, each in rounds.items()
    }
    results["ctranslate2"] |= {"workers": best[0], "batch": best[1]}
    lone = {name: percentiles(each) | {"mean_ms": np.mean(each) * 1000} for name, each in alone.items()}
    return {"lines": len(lines), f"{CLIENTS} clients": results, "a lone request": lone}


async def _overload(
    server: Process, cases: Sequence[tuple[str, dict[str, Any], str]], rate: float, seconds: int
) -> Any:
    outcomes, memory, rng, tasks = Counter[str](), list[float](), random.Random(0), set[asyncio.Task[None]]()

    async def one(kind: str) -> None:
        line, options, expected = rng.choice(cases)
        try:
            if kind == "good":
                status, text = await server.translate(line, **options)
                kind += " and wrong" * (status == 200 and text != expected)
            elif kind == "leaves":  # with settings that no other request has
                asking = server.translate([line] * 5, repetition_penalty=1 + rng.random())
                status = (await asyncio.wait_for(asking, rng.random()))[0]
            elif kind == "malformed":
                status = (await server.post(rng.choice([b'{"q": ', rng.randbytes(500), b'{"q": "a", "B": -1}'])))[0]
            elif rng.random() < 0.5:
                status = (await server.post(b"", claimed=1 << 30))[0]
            else:
                status = (await server.translate([line] * 300))[0]
            outcomes[f"{kind}: {status}"] += 1
        except (TimeoutError, OSError, EOFError) as error:
            outcomes[f"{kind}: {type(error).__name__}"] += 1

    due = start = time.monotonic()
    while (due := due + rng.expovariate(rate / 0.85)) < start + seconds:
        await asyncio.sleep(due - time.monotonic())
        tasks.add(
            task := asyncio.create_task(
                one(rng.choices(["good", "leaves", "malformed", "oversized"], [17, 1, 1, 1])[0])
            )
        )
        task.add_done_callback(tasks.discard)
        if due - start > seconds * (len(memory) + 1) / 10:
            memory.append(server.megabytes())
    await asyncio.wait_for(asyncio.gather(*tasks), 120)
    return {"outcomes": dict(sorted(outcomes.items())), "megabytes": [*memory, server.megabytes()]}


def overload(precision: str, seconds: int) -> dict[str, Any]:
    """Good requests arrive at random, at twice the rate that the server has shown it can answer."""
    lines, translator = corpus("news", 128)[0], Translator.load(T5, source_prefix=PROMPT, precision=precision)
    variants: list[tuple[list[str], dict[str, Any]]] = [
        (lines, {}),
        (lines[:16], {"alpha": 1.0}),
        (lines[16:24], {"B": 2}),
    ]
    cases = [
        (line, options, result.text)
        for some, options in variants
        for line, result in zip(some, translator.translate(some, **SEARCH | options), strict=True)
    ]
    with ours(precision) as server:
        capacity = crowd(server, lines, CLIENTS)[0]["sentences_per_second"]
        return {"capacity": capacity, "seconds": seconds} | asyncio.run(_overload(server, cases, 2 * capacity, seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "overload"])
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--lines", type=int, default=320)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=600)
    given = parser.parse_args()
    if given.what == "speed":
        save(f"serving-{given.precision}", speed(given.precision, given.lines, given.repeats))
    else:
        save("serving-overload", overload(given.precision, given.seconds))


if __name__ == "__main__":
    main()
