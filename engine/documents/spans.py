"""Finding the stretches of a text that are copied instead of translated: links, placeholders, tags, code and emoji.

The answer is a *mask*: a string as long as the text, and equal to it outside the spans. A span's first character is
replaced by a letter for its kind, and its others by `REST`. Those letters are Unicode noncharacters, which no language
uses. Later steps search the mask, where a full stop in a URL can't mislead them, and cut the text at the same places.
"""

from collections.abc import Container
from functools import cache
from typing import TYPE_CHECKING

import regex

from engine.languages.characters import UNSPACED

if TYPE_CHECKING:
    from linkify_it import LinkifyIt

WORD = "\ufdd0"  # has a part in the sentence, like a noun: a placeholder or inline code
LINK = "\ufdd1"  # a word that nothing may be joined to
FOREIGN = "\ufdd2"  # a word or a sign that the vocabulary lacks
OPENING = "\ufdd3"  # markup
CLOSING = "\ufdd4"
ORNAMENT = "\ufdd5"  # has no part in the sentence: an emoji or a comment
BREAK = "\ufdd6"  # layout that no sentence runs across: a line break, a tab, a list mark or a block's tag
WRAP = "\ufdd7"  # a line break in the middle of a sentence
REST = "\ufdd8"
MASKED = f"{WORD}-{REST}"  # all of them, for a character class
ANY = regex.compile(f"[{MASKED}]")


NEWLINES = "\n\r\v\f\x1c-\x1e\x85\u2028\u2029"

ESCAPED_APOSTROPHE = regex.compile(r"(?<=\p{L})&(?:#0?39|#x27|#8217|apos|rsquo);(?=\p{L})")
"""The entity in "don&#39;t" is a part of the word, and no span."""

_BLOCKS = (
    "address|article|aside|blockquote|body|br|caption|dd|details|div|dl|dt|figcaption|figure|footer|form|h[1-6]|head|"
    "header|hr|html|li|main|meta|nav|ol|option|p|section|select|summary|table|tbody|td|tfoot|th|thead|title|tr|ul"
)
# An attribute with no value counts only beside one that has a value, or alone: "if a<b and c>d" has no tag.
_ATTRIBUTES = r"""(?:\s[^<>="']*+(?:=\s*+(?:"[^"]{0,100000}+"|'[^']{0,100000}+')?+[^<>="']*+)++|\s++[\w-]++)?\s*+"""
_TAG_NAME = r"(?:[A-Za-z][\w:.-]*+|\d++)"
_BRACES = r"\{(?:[^{}]++|" * 7 + r"\{[^{}]*+\}" + r")*+\}" * 7  # a bounded depth keeps the search linear
_EMOJI = r"(?:(?![©®](?!\ufe0f))[\p{Extended_Pictographic}\p{Emoji_Presentation}]|[0-9#*]\ufe0f?\u20e3)"


def _pattern(**kinds: list[str]) -> regex.Pattern[str]:
    return regex.compile("|".join(f"(?P<{kind}>{'|'.join(choices)})" for kind, choices in kinds.items()))


_KINDS = {"word": WORD, "link": LINK, "opening": OPENING, "closing": CLOSING, "ornament": ORNAMENT, "block": BREAK}

# Markup and code go first, since they may hold links. Links go before placeholders, which they may hold.
_MARKUP = _pattern(
    block=[
        r"(?m:^ {0,8}(?P<fence>`{3,}+(?![^\n]*`)|~{3,}+)(?s:.*?)(?:^ {0,8}(?P=fence)[`~]*+|\Z))",
        rf"(?i:<(?P<raw>pre|script|style){_ATTRIBUTES}>(?s:.*?)(?:</(?P=raw)>|\Z))",
        rf"(?i:</?(?:{_BLOCKS}){_ATTRIBUTES}/?>)",
        r"<(?:!DOCTYPE|!doctype|\?)[^<>]*+>",
    ],
    word=[
        r"(?<![`\p{LC}])(?P<ticks>`++)[^\n]{1,2000}?(?<!`)(?P=ticks)(?!`)",
        rf"<(?P<code>code|kbd|samp|var){_ATTRIBUTES}>(?s:.{{0,2000}}?)</(?P=code)>",
        rf"<(?:img|input){_ATTRIBUTES}>|<{_TAG_NAME}{_ATTRIBUTES}/>|<%[^<>]*%>",
        r"<[\w.+-]++(?:@|://)[^\s<>]++>",
    ],
    ornament=[r"<!--(?s:.*?)(?:-->|\Z)", r"\x1b\[[\d;]*+m"],
    opening=[rf"<{_TAG_NAME}{_ATTRIBUTES}>"],
    closing=[rf"</{_TAG_NAME}\s*+>"],
)
_MARKDOWN_PAIRS = [
    regex.compile(r"(!?\[)[^\[\]\n]*+(\]\((?:[^()\n]++|\([^()\n]*+\))*+\))"),
    regex.compile(r"(?<![*~\p{LC}\d])(\*{1,3}+|~~)(?=[^\s*~])[^*~\n]++(?<=\S)(\1)(?![*~\p{LC}\d])"),
]
_PLACEHOLDERS = _pattern(
    link=[
        r"(?<![\w+.-])[a-z][a-z\d+]{1,15}://[^\s<>\"" + MASKED + r"]*[\w/}=]",  # a scheme that linkify doesn't know
        r"(?<![\w.])(?:localhost|\d{1,3}(?:\.\d{1,3}){3})(?::\d++)?/[\w./?=&%#~-]*[\w/]",  # a host with no domain
        r"(?<![^\s(\"'“„])(?:[A-Za-z]:\\|\\\\|~/|\.{1,2}/|/(?=[\w.-]++/))[\w.\\/~{}$%-]*[\w\\/}]",  # a file's path
    ],
    word=[
        rf"[$#%]?{_BRACES}",
        r"(?<!\d)%(?:[A-Z_]{2,}+%|(?:\(\w++\)|\d++\$)?[-+#0]?\d*+(?:\.\d++)?(?:ll?|z)?[sdifuxXeEgGcr@]|[1-9](?!\d))",
        r"(?<!\w)\$[A-Za-z_]\w++",
        rf"(?!{ESCAPED_APOSTROPHE.pattern})"
        r"&(?:[A-Za-z][A-Za-z\d]{1,30}|#\d{1,7}|#[xX][\dA-Fa-f]{1,6});",
    ],
    ornament=[rf"(?={_EMOJI})\X", r"[^\P{Cc}\s\x1c-\x1e]"],
)

# Most prose has none of these characters, and so needs none of the searches.
_MAY_HAVE_MARKUP = regex.compile(r"[<`~\x1b]")
_MAY_HAVE_MARKDOWN = regex.compile(r"[*~\]]")
_MAY_HAVE_LINK = regex.compile(r"[.:@](?:[A-Za-z]{2}|//)")
_MAY_HAVE_PLACEHOLDER = regex.compile(r"[^ -\"'-.0-\[\]-z\xc0-\u024f\u2010-\u2026]")
# A link ends at these, although a URL could hold them. Chinese may follow a link with no space between.
_ENDS_LINK = regex.compile(
    rf"[{MASKED}\u3000-\u303f\uff00-\uffef]|{_EMOJI}|(?<![/=#_{UNSPACED}])[{UNSPACED}]++|(?<=[A-Za-z])\\"
)


def cover(kind: str, length: int) -> str:
    """The mask of one span."""
    return kind + REST * (length - 1)


def mask(text: str, tokens: Container[str]) -> str:
    """Mask the spans of a text. The tokeniser's own `tokens`, such as `<hl>`, are left for the model to read."""

    def covered(match: regex.Match[str]) -> str:
        kind = _KINDS[str(match.lastgroup)]
        return match[0] if match[0] in tokens else cover(kind, len(match[0]))

    text = ANY.sub(ORNAMENT, text)
    if _MAY_HAVE_MARKUP.search(text):
        text = _MARKUP.sub(covered, text)
    if _MAY_HAVE_MARKDOWN.search(text):
        for pair in _MARKDOWN_PAIRS:
            text = pair.sub(_cover_pair, text)
    if _MAY_HAVE_LINK.search(text):
        text = _cover_links(text)
    return _PLACEHOLDERS.sub(covered, text) if _MAY_HAVE_PLACEHOLDER.search(text) else text


def _cover_pair(match: regex.Match[str]) -> str:
    opening, closing = len(match[1]), len(match[2])
    return cover(OPENING, opening) + match[0][opening:-closing] + cover(CLOSING, closing)


def _cover_links(text: str) -> str:
    pieces, done = [], 0
    for link in _linkify().match(_ENDS_LINK.sub(lambda match: " " * len(match[0]), text)) or ():
        # "It closed.It was late" lacks a space, and is no address in Italy.
        if link.schema or not link.raw.rpartition(".")[2].istitle():
            pieces += [text[done : link.index], cover(LINK, link.last_index - link.index)]
            done = link.last_index
    return "".join(pieces) + text[done:]


@cache
def _linkify() -> "LinkifyIt":
    from linkify_it import LinkifyIt
    from linkify_it.tlds import TLDS

    return LinkifyIt(options={"fuzzy_link": True}).tlds(TLDS)
