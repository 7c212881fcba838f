"""Calling a peer's adapter in this process if its library is installed here, and otherwise in the peer's environment.

Run as a module, it serves one adapter over stdin and stdout.
"""

import atexit
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

_ROOT = Path(__file__).parents[2]


def create_peer(adapter_class: Any, *arguments: object) -> Callable[..., Any]:
    """`adapter_class.package` is the library that it imports, and `.environment` names a requirements file here."""
    if find_spec(adapter_class.package) is not None:
        return adapter_class(*arguments)
    python = _ROOT / "build/peers" / adapter_class.environment / "bin/python"
    if not (python.parents[1] / "installed").is_file():
        raise ModuleNotFoundError(
            f"{adapter_class.package} is not installed: run `make peers` to build its environment"
        )
    return PeerProcess(python, adapter_class, *arguments)


class PeerProcess:
    """A proxy for `adapter_class(*arguments)` in the interpreter `python`. Arguments and results are pickled."""

    def __init__(self, python: Path | str, adapter_class: type, *arguments: object) -> None:
        self._name = adapter_class.__name__
        self._child = subprocess.Popen(
            [python, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=_ROOT
        )
        atexit.register(self.close)
        self(adapter_class, *arguments)

    def __call__(self, *arguments: object) -> Any:
        assert self._child.stdin and self._child.stdout
        try:
            _send_message(self._child.stdin, arguments)
            return pickle.load(self._child.stdout)
        except (EOFError, BrokenPipeError):
            raise ChildProcessError(
                f"{self._name} exited with code {self._child.wait()}: see its error above"
            ) from None

    def close(self) -> None:
        if self._child.returncode is None:
            self._child.communicate()


def _send_message(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream, protocol=4)  # protocol 5 stores arrays in a form that differs among NumPy's versions
    stream.flush()


def main() -> None:
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not mix with the responses
    adapter_class, *arguments = pickle.load(sys.stdin.buffer)
    adapter = adapter_class(*arguments)
    _send_message(responses, None)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        _send_message(responses, adapter(*pickle.load(sys.stdin.buffer)))


if __name__ == "__main__":
    main()
