"""Finding a text's layout: its line breaks, tabs, indentation and list marks."""

import regex

from engine.documents.spans import BREAK, NEWLINES, WRAP, cover

# A long line that stops in the middle of a sentence, before a line that goes on in lower case, was wrapped to fit.
_WRAP = regex.compile(rf"(?<=[\p{{Ll}},])(?<=[^{NEWLINES}\t]{{40}}) ?\r?\n *+(?=\p{{Ll}}(?![.)]))")

_BULLET = r"[-*+•◦‣▪●·–—]|#{1,6}|>++|\[[ xX]\]|\(?(?:\d{1,3}|[A-Za-z]|[ivx]{2,4})\)"
_NUMBER = r"(?:\d{1,3}\.)++(?! ++\p{Ll})|[a-z]\.(?! ++\p{L}\.)"
_LINE_START = rf"(?<![^{NEWLINES}])[^\S{NEWLINES}]*+"
_LIST_MARK = {
    False: regex.compile(rf"{_LINE_START}(?:(?:{_BULLET})[ \t]++)++"),
    True: regex.compile(rf"{_LINE_START}(?:(?:{_BULLET}|{_NUMBER})[ \t]++)++"),
}
_BREAK = regex.compile(rf"[\t{NEWLINES}]++|(?<!\S)\|(?!\S)")  # the bar is a table's


def mask(text: str, language: str) -> str:
    """Mask the layout of a text, whose spans may be masked already."""
    several_lines = "\n" in text
    if several_lines:
        text = _WRAP.sub(lambda match: cover(WRAP, len(match[0])), text)
    # In many languages "3. Mai" is a date, so a lone line that starts like that is not taken for an item of a list.
    text = _LIST_MARK[several_lines or language == "en"].sub(_cover, text)
    return _BREAK.sub(_cover, text)


def _cover(match: regex.Match[str]) -> str:
    return cover(BREAK, len(match[0]))
