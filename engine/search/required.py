"""Required terms, by dynamic beam allocation (Post and Vilar 2018).

A hypothesis's bank is the number of required tokens that it has placed. The beam's B slots are dealt out among the
banks in rounds, so the model's work doesn't grow with the number of terms. Only a shortlist of M candidates is sorted
into banks: each beam's few best tokens, those that its P phrases want, and the best C of all the others.
"""

import torch
from torch import Tensor

from engine.kernels import top_k
from engine.kernels.memory import upload
from engine.models.slots import compact
from engine.search.phrases import END_THE_WORD, Phrases
from engine.search.requests import LoadedModel, Room
from engine.search.rules import Rule
from engine.search.selection import Selector
from engine.search.state import Arrivals, Beam, Prefixes, inherit
from engine.tokenization.token_bytes import Ending

FEW_BEST = 8


class Required(Selector):
    def __init__(self, rule: Rule, model: LoadedModel, rows: int, room: Room) -> None:
        super().__init__(rule)
        self.per_beam = rule.width + rule.ends.most
        self.phrases = Phrases(rows, room.phrases, room.states, room.edges, upload(model.spellings.kinds, model.device))
        self.sizes = torch.zeros_like(self.phrases.starts)  # [N, 1, P]
        self.states = self.sizes.repeat(1, rule.width, 1)  # [N, B, P]
        self.answers = self.sizes.new_zeros(rows, 1)
        # A rule that proves nothing would search on for more answers until rambling ones won.
        self._answers_wanted = 1 if rule.settings.traits.counts_endings else rule.n_best
        self.continues_word = self.phrases.kinds < len(Ending)  # [V]

    def admit(self, arrivals: Arrivals) -> None:
        rows, phrases = arrivals.rows, self.phrases
        phrases.admit(rows, [request.required for request in arrivals.requests])
        self.sizes[rows], self.states[rows] = phrases.missing(phrases.starts[: rows.stop])[rows], phrases.starts[rows]
        self.answers[rows].zero_()

    def propose(self, best: Tensor, scores: Tensor, beam: Prefixes) -> Tensor:
        wanted = self.phrases.wanted(self.states[: len(best)])  # [N, B, 2P]
        word_end = top_k(scores.masked_fill(self.continues_word, -torch.inf), 1)[1]
        wanted = torch.where(wanted == END_THE_WORD, word_end, torch.where(wanted < 0, best[:, :, :1], wanted))
        return torch.cat([best[:, :, :FEW_BEST], wanted, best[:, :, FEW_BEST:]], 2)

    def take(self, sums: Tensor, tokens: Tensor, beam: Beam) -> Tensor:
        # The peers' rules stop on a count of endings. If only complete outputs could end, that would take long after
        # the sentence is over, and favour rambling. So there an incomplete one ends and counts, but is no answer.
        if not self.rule.settings.traits.counts_endings:
            incomplete = self.phrases.missing(self.states[: len(sums)]).any(2, keepdim=True)
            sums.masked_fill_(incomplete & self.rule.ends.has(tokens), -torch.inf)
        places = self._shortlist(sums)  # [N, M]
        parents, tokens = places // sums.shape[2], tokens.flatten(1).gather(1, places)
        scores = sums.flatten(1).gather(1, places)
        scores = scores.masked_fill(_repeats(parents * len(self.continues_word) + tokens), -torch.inf)
        sums.view(len(sums), -1).scatter_(1, places, scores)

        states = self.phrases.after(inherit(self.states[: len(sums)], parents), tokens)  # [N, M, P]
        chosen = self._deal(scores, self.phrases.missing(states))
        self._taken = inherit(states, chosen)
        return places.gather(1, chosen)

    def _shortlist(self, sums: Tensor) -> Tensor:
        """Places in the flattened sums [N, B, K], in ascending order."""
        count, width, each = sums.shape
        first = min(FEW_BEST + 2 * self.sizes.shape[2], each)  # how many of each beam's `propose` put first
        starts = torch.arange(width, device=sums.device)[:, None] * each
        places = (starts + torch.arange(first, device=sums.device)).flatten().expand(count, -1)
        if first == each:
            return places
        rest = each - first
        best = top_k(sums[:, :, first:].flatten(1), min(self.rule.candidates, width * rest))[1]
        return torch.cat([places, best // rest * each + first + best % rest], 1).sort(1).values

    def _deal(self, scores: Tensor, missing: Tensor) -> Tensor:
        """[N, C] of the M candidates, in order of precedence."""
        scores, by_score = scores.sort(dim=1, descending=True, stable=True)
        # Only one unfinished phrase counts, since a shared first token can't begin them all for free.
        placed, met = self.sizes[: len(scores)] - missing, missing == 0
        banks = ((placed * met).sum(2) + (placed * ~met).amax(2)).gather(1, by_score)
        banks = banks.masked_fill(scores.isneginf(), -1)
        sorted_banks, by_bank = banks.sort(dim=1, stable=True)
        places = torch.arange(banks.shape[1], device=banks.device) - torch.searchsorted(sorted_banks, sorted_banks)
        ranks = torch.empty_like(places).scatter_(1, by_bank, places)  # within its bank

        # Each round serves the fullest bank first, so that some hypothesis always completes the terms, and then the
        # others by score.
        turns = 2 * ranks + (banks < sorted_banks[:, -1:])
        turns = turns.masked_fill(banks < 0, 2 * banks.shape[1])
        return by_score.gather(1, turns.sort(dim=1, stable=True).indices[:, : self.rule.candidates])

    def allows(self, finished: Tensor) -> Tensor:
        answers = finished & ~self.phrases.missing(self._taken).any(2)
        self.answers[: len(answers)].add_(answers.sum(1, keepdim=True))
        return answers

    def may_stop(self, stops: Tensor) -> Tensor:
        return stops & ((self.answers >= self._answers_wanted) | (self.sizes[:, :, 0] == 0))[: len(stops)]

    def advance(self, picks: Tensor) -> None:
        self.states[: len(picks)].copy_(inherit(self._taken, picks))

    def keep(self, rows: Tensor) -> None:
        self.phrases.keep(rows)
        compact(rows, self.sizes, self.states, self.answers)


def _repeats(keys: Tensor) -> Tensor:
    """[N, M]: where a key equals an earlier one of its row."""
    ordered, order = keys.sort(dim=1, stable=True)
    repeats = ordered.diff(dim=1, prepend=ordered[:, :1] - 1) == 0
    return torch.empty_like(repeats).scatter_(1, order, repeats)
