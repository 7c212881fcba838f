"""OUTPUT.partial, which holds a run's results until OUTPUT can be replaced, so that an interrupted run can go on.

Its first line identifies the model and the settings. Each further row holds a fingerprint of some input, its flags
and its result, with tabs between them.
"""

import gzip
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from engine.errors import WidebeamError
from engine.io.files import is_gzip
from engine.io.outputs import appending, replacing
from engine.io.paths import real

Add = Callable[[str, Sequence[str], str], None]
"""Takes a fingerprint, flags and a result of one line."""

_MARK = "widebeam partial output, format "


class Partial:
    """The caller holds the claim on the output. Making one only reads, so that a refusal comes early."""

    def __init__(self, output: Path, resume: bool, versions: Sequence[str]) -> None:
        """The last of the `versions` that it can read is the one that it writes."""
        self.output, target = output, real(output)
        self.path = target.with_name(f"{target.name}.partial")
        self.version = self._newest = versions[-1]
        self._settings = ""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            header = file.readline(100_000).decode(errors="replace").removesuffix("\n")
        if not header.startswith(_MARK):
            raise WidebeamError(f"{self.path} is in the way, and is not from widebeam: move it or delete it")
        self.version, _, self._settings = header.removeprefix(_MARK).partition(": ")
        if self.version not in versions:
            raise WidebeamError(
                f"{self.path} has format {self.version}, which needs a newer widebeam, or is from another command"
            )
        if not resume and any(self.rows()):
            raise WidebeamError(f"{self.path} holds an interrupted run: add resume=true, or delete that file")

    def rows(self) -> Iterator[list[str]]:
        if self.path.exists():
            with self.path.open("rb") as file:
                file.readline()
                for row in file:
                    if row.endswith(b"\n"):  # a kill can leave half a row
                        if row.count(b"\t") < 2:
                            raise WidebeamError(f"{self.path} is damaged: delete it to restart")
                        yield row[:-1].decode(errors="replace").split("\t", 2)

    def check_settings(self, accepted: Collection[str]) -> None:
        if self._settings not in accepted:
            raise WidebeamError(f"{self.path} was begun with another model or other settings: delete it to restart")

    @contextmanager
    def rewriting(self, settings: str) -> Iterator[Add]:
        """Start the file afresh. Until the block has succeeded, `rows` still gives the old ones."""
        with replacing(self.path, like=self.output) as scratch, scratch.open("wb") as file:
            file.write(f"{_MARK}{self._newest}: {settings}\n".encode())
            yield _adder(file, flush=False)

    @contextmanager
    def adding(self, finish: Callable[[], None]) -> Iterator[Add]:
        """Store each result as it comes. Once the block has succeeded, `finish` writes the output from the rows."""
        try:
            with appending(self.path) as file:
                yield _adder(file, flush=True)
            finish()
            self.path.unlink()
        finally:
            if not any(self.rows()):  # there is nothing to resume
                self.path.unlink(missing_ok=True)


def _adder(file: BinaryIO, flush: bool) -> Add:
    def add(fingerprint: str, flags: Sequence[str], text: str) -> None:
        file.write(f"{fingerprint}\t{' '.join(flags)}\t{text}\n".encode())
        if flush:
            file.flush()

    return add


def replace_with_lines(output: Path, lines: Iterable[str]) -> None:
    """Replace the file with these lines, without holding them all in memory. A name that ends in .gz is gzipped."""
    with (
        replacing(output) as scratch,
        scratch.open("wb") as raw,
        gzip.GzipFile("", "wb", fileobj=raw) if is_gzip(output) else nullcontext(raw) as file,
    ):
        file.writelines(f"{line}\n".encode() for line in lines)
