"""What counts as a whole word, for glossaries and required terms."""

import unicodedata

import regex

from engine.languages.characters import UNSPACED

# In a script that puts no spaces between words, each character counts as a word of its own.
_JOINING = rf"[^\W{UNSPACED}]"

_IS_UNSPACED = regex.compile(rf"[{UNSPACED}\u3001-\u303f]")  # with the punctuation of Chinese and Japanese
_IS_JOINING = regex.compile(_JOINING)
_WORD = regex.compile(rf"{_JOINING}+|\S")
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")


def joins(character: str) -> bool:
    """Whether this character and a letter next to it are parts of one word."""
    return _IS_JOINING.match(character) is not None


def is_unspaced(character: str) -> bool:
    return _IS_UNSPACED.match(character) is not None


def normalised(text: str) -> str:
    """The form in which terms are compared. It has no invisible characters, such as soft hyphens."""
    return " ".join(unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).replace("’", "'").split())


def words(text: str) -> tuple[str, ...]:
    """The words and punctuation marks of a text, normalised."""
    return tuple(_WORD.findall(normalised(text)))


def stem(term: str) -> tuple[str, bool]:
    """A term without its final `*`, and whether it had one. The star allows any ending."""
    starred = len(term) > 1 and term.endswith("*")
    return (term[:-1].rstrip(), True) if starred else (term, False)


def has_term(text: str, term: str) -> bool:
    """Whether the text has the term as whole words, or with an ending if the term allows one."""
    term, any_ending = stem(term)
    text, term = normalised(text), normalised(term)
    start = text.find(term)
    while start >= 0:
        end = start + len(term)
        begins_word = not (joins(term[:1]) and joins(text[start - 1 : start]))
        ends_word = not (joins(term[-1:]) and joins(text[end : end + 1]))
        if begins_word and (ends_word or any_ending):
            return True
        start = text.find(term, start + 1)
    return False
