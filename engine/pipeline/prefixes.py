"""From a target prefix to the tokens that are forced, and the ways in which the model may spell the rest of it."""

from collections.abc import Sequence
from itertools import accumulate

from engine.io.files import one_line
from engine.languages.characters import visible
from engine.tokenization.token_bytes import Spellings
from engine.tokenization.tokenizer import Tokenizer

Choice = Sequence[range]  # for each step, the tokens that it allows, as places in `Spellings.index`

# The first bytes of what may follow a final space: all but white space, and the punctuation that clings to a word.
_WORD_STARTS = [(b'"', b"'"), (b"(", b","), (b"-", b"."), (b"/", b"?"), (b"@", b"\xff")]


def usual_tokens(prefix: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode([visible(prefix).rstrip()], target=True)[0]


def new_word(spellings: Spellings) -> list[Choice]:
    """The ways to go on after a prefix that ends in a space. The space is part of a token, or one by itself."""
    index = spellings.index
    choices = [[index.between(b" " + low, b" " + high)] for low, high in _WORD_STARTS]
    choices += [[index.equal_to(b" "), index.between(low, high)] for low, high in _WORD_STARTS]
    return [choice for choice in choices if all(choice)]


def open_end(tokens: Sequence[int], greedy: bool, spellings: Spellings) -> tuple[int, list[Choice]]:
    """How many of a prefix's last tokens to leave unforced, and the choices that take their place.

    One choice is those same tokens. Each of the others ends in a token that reaches past the end of the prefix, and
    may get there by cutting one of the usual tokens short. A greedy search is not offered that, because the shorter
    token is often the likelier one, and it could not turn back.
    """
    index, pieces = spellings.index, [spellings.pieces[token] for token in tokens]
    text, ends = b"".join(pieces), accumulate(map(len, pieces))
    branches: list[tuple[int, list[range]]] = []  # the token at which a choice leaves the usual ones, and how
    for at, end in enumerate(ends):
        start = end - len(pieces[at])
        for cut in range(max(start, len(text) - spellings.longest), min(start + 1, end) if greedy else end):
            past = index.extending(text[cut:])
            if past and cut == start:
                branches.append((at, [past]))
            elif past and _is_natural(tokens[:at], shorter := index.equal_to(text[start:cut]), past, spellings):
                branches.append((at, [shorter, past]))
    if not branches:
        return 0, []
    first = branches[0][0]
    usual = [range(rank, rank + 1) for rank in spellings.ranks[tokens[first:]]]
    return len(usual), [usual, *([*usual[: at - first], *branch] for at, branch in branches)]


def _is_natural(before: Sequence[int], first: range, second: range, spellings: Spellings) -> bool:
    """Whether the tokeniser itself would put a token of the first range before one of the second, in a few trials."""
    tokens, tokenizer = spellings.index.tokens, spellings.tokenizer
    trials = [[*before[-4:], tokens[a], tokens[b]] for a in first for b in second[:: 1 + len(second) // 16]]
    again = tokenizer.encode(tokenizer.decode(trials), target=True)
    return any(trial[-2:] == own[-2:] for trial, own in zip(trials, again, strict=True))


def as_typed(text: str, prefix: str, tokenizer: Tokenizer) -> str:
    """The output with its prefix as it was given. A tokeniser may have changed it, say from "…" to "..."."""
    if text.startswith(prefix):
        return text
    spelt = one_line(tokenizer.decode([usual_tokens(prefix, tokenizer)])[0]).strip()
    if not text.startswith(spelt):
        return text
    rest = text.removeprefix(spelt)
    return prefix + (rest.lstrip() if prefix[-1].isspace() else rest)
