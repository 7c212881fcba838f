"""Slow, plain statements of what the searches must return. They share no code with the engine."""

import itertools
import math
import random
from functools import cache

import torch

from engine import ModelInfo, Translator

EOS = 0


class Digits:
    """A vocabulary in which a token is spelt as its number."""

    unk = None

    def encode(self, texts, target=False):
        return [[int(word) for word in text.split()] for text in texts]

    def decode(self, sequences):
        return [" ".join(map(str, sequence)) for sequence in sequences]


class HashModel:
    """A model whose next-token distribution is a hash of the source and the prefix."""

    def __init__(self, size, seed=0, eos_bias=0.0, spread=2.0):
        self.size, self.seed, self.eos_bias, self.spread = size, seed, eos_bias, spread
        self.log_probs, self.weights = cache(self._log_probs), cache(self._weights)
        self.rows = 0

    def _log_probs(self, source, prefix):
        rng = random.Random(repr((self.seed, source, prefix)))
        logits = [rng.gauss(0, self.spread) + (self.eos_bias if token == EOS else 0) for token in range(self.size)]
        total = math.log(sum(map(math.exp, logits)))
        return [logit - total for logit in logits]

    def _weights(self, source, prefix):
        rng = random.Random(repr((source, prefix)))
        weights = [rng.random() ** 3 for _ in source]
        return [weight / sum(weights) for weight in weights]

    def log_prob(self, source, tokens):
        return sum(self.log_probs(source, tuple(tokens[:i]))[token] for i, token in enumerate(tokens))

    def start(self, sources, lengths, width):
        return HashState(
            self, [tuple(row[:n]) for row, n in zip(sources.tolist(), lengths.tolist(), strict=True)], sources.shape[1]
        )

    def translator(self, **options):
        return Translator(self, Digits(), ModelInfo(self.size, start=EOS, eos=EOS), **{"workers": 1, **options})


class HashState:
    def __init__(self, model, sources, longest):
        self.model, self.sources, self.longest, self.prefixes = model, sources, longest, None

    def step(self, tokens, parents):
        if self.prefixes is None:
            self.prefixes = [[() for _ in row] for row in tokens]
        else:
            rows = zip(self.prefixes, parents.tolist(), tokens.tolist(), strict=True)
            self.prefixes = [[(*old[p], t) for p, t in zip(ps, ts, strict=True)] for old, ps, ts in rows]
        self.model.rows += tokens.numel()
        return torch.tensor(self._each(self.model.log_probs)) + 3.0  # logits, not log-probabilities

    def attention(self):
        return torch.tensor(self._each(lambda s, p: self.model.weights(s, p) + [0.0] * (self.longest - len(s))))

    def _each(self, function):
        return [[function(s, p) for p in row] for s, row in zip(self.sources, self.prefixes, strict=True)]

    def keep(self, sentences, steps):
        self.sources = [self.sources[i] for i in sentences.tolist()]
        self.prefixes = self.prefixes and [self.prefixes[i] for i in sentences.tolist()]


def power(alpha):
    return lambda total, tokens: total / len(tokens) ** alpha


def plain_search(gains, B, max_len, rank, rule="classic", margin=math.inf):
    """One sentence, run to its cap. `gains(prefix)` lists what each token adds to S.

    Returns every answer as (tokens without EOS, score), best first, and whether the line is flagged.
    """
    beam, finished, dropped = [((), 0.0)], [], []
    for step in range(max_len + 1):
        live = [item for item in beam if item[0][-1:] != (EOS,)]
        if not live:
            break
        best_live, candidates = live[0], []
        for tokens, total in beam:
            if tokens[-1:] != (EOS,):
                candidates += [((*tokens, t), total + gain) for t, gain in enumerate(gains(tokens)) if gain > -math.inf]
            elif rule == "competing":
                candidates.append((tokens, total))
        beam = sorted(candidates, key=lambda item: -item[1])[:B]
        beam = [item for item in beam if item[1] >= beam[0][1] - margin]
        ended = [item for item in beam if item[0][-1] == EOS]
        finished = ended if rule == "competing" else finished + ended
        if step == max_len:
            dropped = [item for item in beam if item[0][-1] != EOS]
    if not finished:
        return [(list(best_live[0]), rank(best_live[1], best_live[0]))], True
    answers = sorted(((list(tokens[:-1]), rank(total, tokens)) for tokens, total in finished), key=lambda a: -a[1])
    return answers, any(rank(total, tokens) > answers[0][1] for tokens, total in dropped)


def brute_force(gains, size, max_len, rank):
    """Every output of up to `max_len` tokens, best first."""
    answers = []
    for length in range(max_len + 1):
        for body in itertools.product(range(1, size), repeat=length):
            tokens = (*body, EOS)
            total = sum(gains(tokens[:i])[token] for i, token in enumerate(tokens))
            if total > -math.inf:
                answers.append((list(body), rank(total, tokens)))
    return sorted(answers, key=lambda answer: -answer[1])
