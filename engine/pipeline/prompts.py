"""A language model's sources. Unlike an encoder's, they keep their white space, since the output carries on from it."""

from collections.abc import Sequence

from engine.languages.words import is_unspaced
from engine.models.protocol import ModelInfo
from engine.tokenization.tokenizer import Tokenizer


def encode(texts: Sequence[str], tokenizer: Tokenizer, info: ModelInfo) -> list[list[int]]:
    whole = [info.source_prefix + text for text in texts]
    if info.chat:
        return info.chat(whole)
    return [[*info.source_head, *ids, *info.source_tail] for ids in tokenizer.encode(whole)]


def shortened(text: str, most: int, tokenizer: Tokenizer, info: ModelInfo) -> list[int] | None:
    """The tokens of as much of the text as fits in so many: a message's start, or the end of a text to continue."""
    low, high, fitting = 0, len(text), None
    while high - low > 1:
        middle = (low + high) // 2
        (ids,) = encode([text[:middle] if info.chat else text[-middle:]], tokenizer, info)
        low, high, fitting = (middle, high, ids) if len(ids) <= most else (low, middle, fitting)
    return fitting


def wants_space(source: Sequence[int], tokenizer: Tokenizer, info: ModelInfo) -> bool:
    """Whether a word that starts the output needs a space to part it from the prompt."""
    if not info.decoder_only:
        return False
    before, whole = tokenizer.decode([source[-8:-1], source[-8:]])
    if whole == before:  # it ends in a control token
        return False
    opens = whole[-1] in "([{<„“‘«¿¡" or whole[-2:] in (' "', " '")
    return not (whole[-1].isspace() or opens or is_unspaced(whole[-1]))
