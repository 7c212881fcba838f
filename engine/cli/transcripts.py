"""How `transcribe` writes passages in each format. All of them stream: a segment's lines depend on no later one."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from engine.cli import formats
from engine.io.files import one_line
from engine.speech import subtitles
from engine.speech.results import Passage, Segment

SUFFIXES = {"text": ".txt", "jsonl": ".jsonl", "srt": ".srt", "vtt": ".vtt"}


def named_format(path: Path | None) -> str:
    """The format that a file's name announces."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix[1:] if path else ""
    return {"srt": "srt", "vtt": "vtt", "webvtt": "vtt"}.get(suffix) or formats.named_format(path)


def lines(passages: Iterable[Passage], format: str, several: bool) -> Iterator[str]:
    """The lines of output. With `several` recordings, each line of plain text starts with its recording's name."""
    if format == "jsonl":
        return _records(passages)
    segments = ((passage, segment) for passage in passages for segment in passage.segments)
    if format == "text":
        return (f"{_name(passage)}\t" * several + subtitles.plain(segment.text) for passage, segment in segments)
    return subtitles.lines((segment for _, segment in segments), format)


def _name(passage: Passage) -> str:
    return one_line(passage.audio.encode(errors="backslashreplace").decode()).replace("\t", " ")


def _records(passages: Iterable[Passage]) -> Iterator[str]:
    """A JSON record for each segment. An error, a skipped window or a silent recording gets a record with no text."""
    written = False
    for passage in passages:
        for segment in passage.segments:
            fields: dict[str, Any] = {"language": segment.language or passage.language, "hypotheses": _found(segment)}
            yield _record(passage, segment.start, segment.end, segment.text, segment.flags, **fields)
        if passage.error:
            yield _record(passage, passage.end, passage.end, "", passage.flags, error=passage.error)
        elif "skipped" in passage.flags:
            yield _record(passage, passage.end, passage.end, "", ("skipped",))
        elif passage.last and not written:
            yield _record(passage, 0.0, passage.end, "", ("no_speech",))
        written = (written or bool(passage.segments or passage.flags)) and not passage.last


def _found(segment: Segment) -> list[dict[str, Any]]:
    return [formats.hypothesis_record(hypothesis) for hypothesis in segment.hypotheses]


def _record(passage: Passage, start: float, end: float, text: str, flags: tuple[str, ...], **more: Any) -> str:
    record = {"audio": passage.audio, "start": start, "end": round(end, 3), "text": text, "language": passage.language}
    return formats.with_fields(json.dumps(record | {"flags": flags} | more, ensure_ascii=False), {})
