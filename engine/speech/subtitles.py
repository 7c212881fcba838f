"""Segments as SRT or WebVTT."""

import html
import itertools
from collections.abc import Callable, Iterable, Iterator

import wcwidth

from engine.io.files import one_line
from engine.languages.words import is_unspaced
from engine.speech.results import Segment

FORMATS = ("srt", "vtt")
_COLUMNS = 42  # the display width of a line. A Chinese, Japanese or Korean character takes two columns


def lines(segments: Iterable[Segment], format: str) -> Iterator[str]:
    if format == "srt":
        return _cues(segments, ",", _for_srt)
    return itertools.chain(["WEBVTT", ""], _cues(segments, ".", _for_vtt))


def plain(text: str) -> str:
    return " ".join(one_line(text).split())


def _cues(segments: Iterable[Segment], point: str, escaped: Callable[[str], str]) -> Iterator[str]:
    for number, segment in enumerate(segments, 1):
        yield from (str(number), f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}")
        yield from map(escaped, _wrap_text(plain(segment.text)))
        yield ""


def _wrap_text(text: str) -> list[str]:
    """Break lines by Unicode's rules. They find no word boundaries in scripts such as Thai, so those break anywhere."""
    return wcwidth.wrap(text, _COLUMNS, break_long_words=any(map(is_unspaced, text)), propagate_sgr=False)


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"


def _for_vtt(text: str) -> str:
    return html.escape(text, quote=False)


def _for_srt(text: str) -> str:
    """SRT has no escapes. An invisible word joiner keeps a player from reading a tag, a style or a time in the text."""
    return text.replace("<", "<\u2060").replace("{", "{\u2060").replace("\\", "\\\u2060").replace("-->", "--\u2060>")
