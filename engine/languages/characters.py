"""Character classes: scripts that are written without spaces, and invisible characters."""

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Line_Break=Complex_Context}\p{Tibetan}\p{Yi}"
"""The letters of the scripts that put no spaces between words, for a character class."""

_ALPHABETIC = r"[\p{Latin}\p{Greek}\p{Cyrillic}]"
_INVISIBLE = regex.compile(
    r"[\u00ad\u2060\ufeff]"
    rf"|(?<![{UNSPACED}])\u200b"  # in Thai or Khmer it separates words
    rf"|(?<={_ALPHABETIC})(?:\p{{Cf}}|[^\P{{Cc}}\s])++(?={_ALPHABETIC})"  # Persian, Hindi and emoji need their joiners
)
_NOTHING = regex.compile(r"[\s\p{Cc}\p{Cf}\ufffd]*+")


def visible(text: str) -> str:
    """The text without soft hyphens and the like, which cut a word into pieces that the model has never seen."""
    return text if text.isprintable() else _INVISIBLE.sub("", text)


def has_no_content(text: str) -> bool:
    """Whether there is nothing but white space, control characters and the marks of undecodable bytes."""
    return _NOTHING.fullmatch(text) is not None
