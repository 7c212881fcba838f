"""Each engine in a process of its own, which answers one request at a time."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from benchmarks.common import ROOT, WORK, timed
from benchmarks.engines import Spec

ALPHA = 0.6
PROMPT = "translate English to German: "


class Server:
    def __init__(self, spec: Spec) -> None:
        arguments = [sys.executable, "-m", "benchmarks.engines", json.dumps(asdict(spec))]
        WORK.mkdir(parents=True, exist_ok=True)
        self.log = WORK / f"{spec.engine}.log"
        with self.log.open("w") as log:
            self.child = subprocess.Popen(
                arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, cwd=ROOT
            )

    def ask(self, lines: Sequence[str], B: int, batch: int) -> dict[str, Any]:
        assert self.child.stdin and self.child.stdout
        print(json.dumps({"lines": lines, "B": B, "alpha": ALPHA, "batch": batch}), file=self.child.stdin, flush=True)
        if not (answer := self.child.stdout.readline()):
            raise ChildProcessError(self.log.read_text().strip().rpartition("\n")[2])
        return json.loads(answer)


class Servers(dict[Spec, Server]):
    def __missing__(self, spec: Spec) -> Server:
        self[spec] = Server(spec)
        return self[spec]

    def stop(self, *specs: Spec) -> None:
        for spec in specs or list(self):
            if server := self.pop(spec, None):
                server.child.kill()
                server.child.wait()


def cold(spec: Spec, lines: Sequence[str], B: int, batch: int) -> float:
    """Seconds from starting a process to its answer."""
    servers = Servers()
    try:
        return timed(lambda: servers[spec].ask(lines, B, batch))[0]
    finally:
        servers.stop()


def convert(folder: str) -> None:
    """For CTranslate2, in another process: its converter loads torch."""
    program = "import sys; from benchmarks.engines import converted; converted(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, folder], check=True, capture_output=True, cwd=ROOT)
