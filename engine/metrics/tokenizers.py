"""Which of sacrebleu's tokenisers suits a language or a text."""

from collections.abc import Callable, Iterable

from engine.errors import WidebeamError, check_choice
from engine.languages.codes import HAN, is_unspaced, script

SPACED = "13a"
"""The usual tokeniser, which finds words by the spaces and punctuation between them."""

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Yi}]"


def for_language(language: str | None) -> str:
    """sacrebleu's own choices for Japanese and Korean need extra packages, so those are scored by characters."""
    if script(language) == HAN:
        return "zh"
    return "char" if is_unspaced(language) or script(language) in ("Kore", "Hang") else SPACED


def for_text(texts: Iterable[str]) -> str:
    """13a, unless the text is largely in a script with no spaces between words, and nobody has put any in."""
    import regex

    text = " ".join(texts)
    characters = regex.findall(_UNSPACED, text)
    if not characters:
        return SPACED
    # Such a character carries about as much as two letters. Text that was cut into words has under three per word.
    other_letters = sum(map(str.isalpha, regex.sub(_UNSPACED, "", text)))
    words = len(regex.findall(_UNSPACED + r"\S*", text))
    if 2 * len(characters) < other_letters or len(characters) < 3 * words:
        return SPACED
    return "zh" if len(regex.findall(r"\p{Han}", text)) > 0.9 * len(characters) else "char"


def load(name: str) -> Callable[[str], str]:
    import sacrebleu

    check_choice("tokenize", name, sacrebleu.BLEU.TOKENIZERS)
    try:
        return sacrebleu.BLEU(tokenize=name).tokenizer
    except (RuntimeError, ImportError, OSError) as error:
        raise WidebeamError(f"tokenize={name} is not available: {' '.join(str(error).split())}") from None
