"""From a required term to the automaton that follows it through the output, however the output is cut into tokens.

Its state says how many bytes of the term end the output so far, as in Knuth, Morris and Pratt's string search. A match
counts only if it starts a word, and it is complete once the word has ended.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from engine.languages.characters import visible
from engine.languages.words import is_unspaced, stem
from engine.search.phrases import END_THE_WORD, NO_TOKEN, Phrase
from engine.tokenization.token_bytes import KINDS, Ending, Index, Spellings, ends_with_gap, starts_with_gap, word_breaks

# While nothing has matched, the state is the `Ending` of the last token, or SPACE after a token that is only a space.
# State SPACE + k has matched k bytes. The one after the last of those has seen the word end.
SPACE = 4

Edges = dict[int, int]  # from one state: the next state for each token


@lru_cache(maxsize=4096)
def phrase(term: str, spellings: Spellings) -> Phrase | None:
    """The automaton for a term, or None if the vocabulary can't spell it."""
    text, any_ending = stem(term)
    # The space makes a byte-level vocabulary spell the start of a word, as the others do anyway.
    tokens = spellings.tokenizer.encode([f" {visible(text)}"], target=True)[0]
    pieces = [spellings.pieces[token] for token in tokens]
    if spellings.tokenizer.unk in tokens or not all(pieces) or not b"".join(pieces).strip():
        return None
    return _Builder(tokens, any_ending, not is_unspaced(text[0]), spellings).build()


class _Builder:
    def __init__(self, tokens: Sequence[int], any_ending: bool, spaced: bool, spellings: Spellings) -> None:
        self.spellings, self.spaced = spellings, spaced
        pieces = [spellings.pieces[token] for token in tokens]
        self.text = b"".join(pieces).strip()
        self.starts_word = not starts_with_gap(self.text)
        self.ends_word = not (any_ending or ends_with_gap(self.text))
        self.done = SPACE + len(self.text) + 1
        # The tokeniser's own spelling: the token that starts at each byte of the term, or at a space before it.
        starts = accumulate(map(len, pieces), initial=-b"".join(pieces).index(self.text))
        self.usual = dict(zip(starts, tokens, strict=False))

    def build(self) -> Phrase:
        edges = self._edges()
        rows = [(state, token, each[token]) for state, each in enumerate(edges) for token in sorted(each)]
        tables = (np.reshape(rows, (-1, 3)), self._defaults(), *self._route(edges))
        return Phrase(*(np.array(table, np.int32) for table in tables))

    def _edges(self) -> list[Edges]:
        text, index = self.text, self.spellings.index
        onward = [dict(self._matches(index, matched)) for matched in range(len(text))]
        # A match may start inside a token, whatever came before that token.
        anywhere = {index.tokens[place]: SPACE for place in index.equal_to(b" ")}
        anywhere = _furthest(anywhere, self._matches(self.spellings.tails, 0))
        at_gap = _furthest(anywhere, onward[0].items())
        in_word = anywhere if self.starts_word else at_gap
        edges = [in_word if state == Ending.WORD else at_gap for state in range(SPACE + 1)]
        breaks = list(word_breaks(text))
        for matched in range(1, len(text) + 1):
            # If this match fails, a later one may already have begun within it.
            begun = [matched - at for at in (0, *breaks) if at < matched and text.startswith(text[at:matched])]
            moves = (move for count in begun if count < len(text) for move in onward[count].items())
            edges.append(_furthest(at_gap if ends_with_gap(text[:matched]) else in_word, moves))
        # With the whole term matched, a token that starts with a gap completes it. The defaults say so.
        edges[-1] = {token: end for token, end in edges[-1].items() if self.spellings.kinds[token] < len(Ending)}
        return [*edges, {}]

    def _matches(self, index: Index, matched: int) -> Iterator[tuple[int, int]]:
        """The tokens that continue the term after its first `matched` bytes, each with the state it leads to."""
        rest = self.text[matched:]
        for size in range(1, min(len(rest), self.spellings.longest) + 1):
            state = self.done if size == len(rest) and not self.ends_word else SPACE + matched + size
            yield from ((index.tokens[place], state) for place in index.equal_to(rest[:size]))
        for place in index.extending(rest):
            if not self.ends_word or starts_with_gap(index.texts[place][len(rest) :]):
                yield index.tokens[place], self.done

    def _defaults(self) -> np.ndarray:
        defaults = np.tile(np.arange(KINDS) % len(Ending), (self.done + 1, 1))
        # A token with no ending leaves the output's as it was, but breaks a match.
        defaults[:, Ending.NONE] = Ending.WORD
        defaults[: SPACE + 1, Ending.NONE] = range(SPACE + 1)
        defaults[self.done - 1, len(Ending) :] = defaults[self.done] = self.done
        return defaults

    def _route(self, edges: list[Edges]) -> tuple[list[tuple[int, int]], list[int]]:
        """For each state, the tokens to offer the search and how many are still missing."""
        # From the end backwards: the next token from each number of matched bytes, and the tokens needed from there.
        size = len(self.text)
        following, needed = {}, {size: 0}
        for matched in reversed(range(size)):
            steps = {
                self.spellings.index.tokens[place]: needed[end] + 1
                for end in range(matched + 1, min(size, matched + self.spellings.longest) + 1)
                if end in needed
                for place in self.spellings.index.equal_to(self.text[matched:end])
            }
            if steps:
                usual = self.usual.get(matched)
                following[matched] = usual if usual in steps else min(steps, key=steps.__getitem__)
                needed[matched] = steps[following[matched]]

        # A term begins either bare, or with a space. One in an unspaced script gets the space only if it must.
        bare, total = following.get(0, NO_TOKEN), needed.get(0, 0)
        space = next((token for token, state in edges[Ending.GAP].items() if state == SPACE), NO_TOKEN)
        spaced = self.usual.get(-1, space) if self.spaced or bare == NO_TOKEN else NO_TOKEN
        if spaced != NO_TOKEN:
            total = max(total, needed.get(min(edges[Ending.WORD][spaced] - SPACE, size), 0) + 1)
        entry = bare if spaced == NO_TOKEN else spaced

        wanted = [(spaced, bare)] * SPACE
        if self.starts_word:
            wanted[Ending.WORD], wanted[Ending.CLOSING] = (spaced, NO_TOKEN), (entry, NO_TOKEN)
        if bare != NO_TOKEN:
            wanted[Ending.OPENING] = bare, NO_TOKEN
        missing = [total] * SPACE
        for matched in range(size):
            wanted.append((following.get(matched, NO_TOKEN), entry))
            missing.append(min(needed.get(matched, total), total))
        return [*wanted, (END_THE_WORD, NO_TOKEN), (NO_TOKEN, NO_TOKEN)], [*missing, 0, 0]


def _furthest(edges: Edges, moves: Iterable[tuple[int, int]]) -> Edges:
    """A copy of the edges with these moves added. If a token then has two, the one with the longer match is kept."""
    edges = dict(edges)
    for token, state in moves:
        edges[token] = max(state, edges.get(token, state))
    return edges
