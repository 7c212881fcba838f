"""Writing translations to a file so that an interrupted run can go on, and never looks complete.

OUTPUT.partial has a row for each input line, whose result is its line of output. OUTPUT is replaced only at the end.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine.cli import formats, journal_format_1
from engine.cli.partial import Partial, replace_with_lines
from engine.cli.records import Record
from engine.errors import WidebeamError
from engine.io.paths import real

Write = Callable[[Record, Sequence[str], str], None]
"""Takes an input record, its flags and its line of output."""


def _fingerprint(record: Record) -> str:
    content: Any = (record.line.text, record.line.target_prefix, record.line.required)
    if record.fields or record.failure:
        content += (record.fields, record.failure and record.failure.error)
    return hashlib.blake2b(repr(content).encode(), digest_size=8).hexdigest()


class Journal(Partial):
    def __init__(self, output: Path, resume: bool) -> None:
        super().__init__(output, resume, ["1", "2"])

    def begin(
        self, signature: str, identity: str, values: dict[str, Any], records: Iterator[Record]
    ) -> Iterator[list[str]]:
        """Take the records that are done already, and yield the flags of each. `identity` digests the settings."""
        is_old = self.version == "1"
        if any(self.rows()):
            identities = journal_format_1.identities(values) if is_old else [identity]
            self.check_settings([f"{signature} {accepted}" for accepted in identities])
        if is_old:
            journal_format_1.restore_previous(real(self.output))
        with self.rewriting(f"{signature} {identity}") as add:
            for number, (stored, flags, text) in enumerate(self.rows(), 1):
                record = next(records, None)
                if record is None or not self._matches(record, stored, flags):
                    raise WidebeamError(f"line {number} of the input has changed since {self.path} was begun")
                if is_old and values["format"] == "jsonl":  # format 1 did not store the user's fields
                    text = formats.with_fields(text, record.fields)
                add(_fingerprint(record), flags.split(), text)
                yield flags.split()

    def _matches(self, record: Record, stored: str, flags: str) -> bool:
        if self.version != "1":
            return _fingerprint(record) == stored
        if record.failure and "too_long" in record.failure.flags:  # format 1 hashed the whole of such a line
            return "too_long" in flags or "truncated" in flags
        return _fingerprint(Record(record.line)) == stored

    @contextmanager
    def writer(self) -> Iterator[Write]:
        """Store each result as it comes, and replace the output once the block has succeeded."""
        with self.adding(lambda: replace_with_lines(self.output, (text for _, _, text in self.rows()))) as add:
            yield lambda record, flags, text: add(_fingerprint(record), flags, text)
