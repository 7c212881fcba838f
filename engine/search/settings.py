"""The `beam.*` settings, and how the unset ones get their values."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, NamedTuple, TypeGuard

from engine.errors import WidebeamError, check_choice, check_integer, check_number
from engine.search.rules import RULES, Rule

MAX_B = 4096
MAX_END_TOKENS = 64
MAX_ALPHA = 8  # L^α must stay within float32


# What an algorithm puts in place of the model's settings. It runs under no other rule.
_IMPLIED: dict[str, dict[str, Any]] = {
    "beam": {},
    "best_first": {"rule": "competing", "alpha": 0.0},
    "exact": {"rule": "classic", "alpha": 0.0},
    "sample": {"rule": "classic", "alpha": 0.0, "B": 1},
}
_MBR_SAMPLES = 32
_BANS = ("banned_tokens", "banned_sequences")

# A key that is not at its default needs another key to have one of some values.
_NEEDS: dict[str, tuple[str, Sequence[object]]] = {
    **{
        key: ("rule", [name for name in RULES if key in RULES[name].own_keys])
        for rule in RULES.values()
        for key in rule.own_keys
    },
    **dict.fromkeys(["temperature", "top_k", "top_p", "epsilon", "seed"], ("algorithm", ["sample"])),
    **dict.fromkeys(["beta", "prune_margin", "groups"], ("algorithm", ["beam"])),
    **dict.fromkeys(["attention", "anti_lm_weight"], ("algorithm", ["beam", "sample"])),
    **dict.fromkeys(["mbr", "reverse_weight"], ("algorithm", ["beam", "best_first", "sample"])),
    "length_reward": ("algorithm", ["beam", "exact"]),
    "node_budget": ("algorithm", ["exact"]),
}

_NUMBERS = {
    "beta": (0, 1000), "length_reward": (-1000, 1000), "patience": (0.001, 1000), "repetition_penalty": (0.001, 1000),
    "anti_lm_weight": (0, 10), "reverse_weight": (0, 1), "diversity": (0, 1e6), "temperature": (0.001, 1000),
    "top_p": (1e-6, 1), "epsilon": (0, 1), "prune_margin": (0, 1e6),
}  # fmt: skip
_INTEGERS = {
    "B": (1, MAX_B), "max_len": (1, 1e6), "min_len": (0, 1e6), "no_repeat_ngram": (0, 1e6), "anti_lm_steps": (1, 1e6),
    "node_budget": (1, 1e6), "groups": (1, MAX_B), "top_k": (0, 1e9), "seed": (0, 2**63),
}  # fmt: skip
_CHOICES: dict[str, Sequence[object]] = {
    "rule": list(RULES), "algorithm": list(_IMPLIED), "length_penalty": ["power", "gnmt"],
    "early_stopping": [False, True, "never"], "renormalize": [False, True], "attention": [False, True],
    "mbr": ["chrf", "bleu"],
}  # fmt: skip


class Ranking(NamedTuple):
    """The settings that only rank the finished and decide when to stop, so that one search serves many."""

    alpha: float
    beta: float = 0.0


@dataclass(frozen=True)
class BeamSettings:
    """docs/search.md explains each."""

    B: int = 5
    alpha: float = 0.7
    rule: str = "classic"
    algorithm: str = "beam"
    max_len: int | None = None  # None: from each source's length
    min_len: int = 0
    n_best: int | str = 1  # or "all"
    early_stopping: bool | str = False
    patience: float = 1.0

    no_repeat_ngram: int = 0
    repetition_penalty: float = 1.0
    banned_tokens: Sequence[Any] = ()  # ids, or words
    banned_sequences: Sequence[Any] = ()  # lists of ids, or texts
    forced_first: int | None = None
    forced_last: int | None = None
    end_tokens: Sequence[int] | None = None  # None: the model's EOS
    renormalize: bool = False
    terms: Sequence[Any] = ()  # each a `Term`. It is the one setting that only Python can give

    length_penalty: str = "power"
    beta: float = 0.0
    length_reward: float = 0.0
    prune_margin: float | None = None
    attention: bool = False

    anti_lm_weight: float = 0.0
    anti_lm_steps: int | None = None  # None: all
    reverse_weight: float = 0.0
    mbr: str | None = None

    node_budget: int = 2000
    groups: int = 1
    diversity: float = 0.5

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    epsilon: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        self._check_values()
        self._check_combinations()

    def _check_values(self) -> None:
        if isinstance(self.length_penalty, Real):
            raise WidebeamError(
                f"beam.length_penalty names a formula, power or gnmt: did you mean beam.alpha={self.length_penalty}?"
            )
        for key, value in self._changed().items():
            if key in _CHOICES:
                check_choice(f"beam.{key}", value, _CHOICES[key])
            elif key in _NUMBERS:
                check_number(f"beam.{key}", value, *_NUMBERS[key])
            elif key in _INTEGERS:
                check_integer(f"beam.{key}", value, *map(int, _INTEGERS[key]))
        check_number("beam.alpha", self.alpha, -MAX_ALPHA if self.traits.counts_endings else 0, MAX_ALPHA)
        if self.n_best != "all":
            check_integer("beam.n_best", self.n_best, 1)
        if not _is_list(self.banned_tokens):
            raise WidebeamError(f"beam.banned_tokens must be a list of token ids or words, not {self.banned_tokens!r}")
        sequences, ends = self.banned_sequences, self.end_tokens
        if not _is_list(sequences) or not all(isinstance(each, list | tuple | str) and each for each in sequences):
            raise WidebeamError(f"beam.banned_sequences must hold lists of token ids, or texts, not {sequences!r}")
        if ends is not None and not (_is_list(ends) and len(ends) <= MAX_END_TOKENS):
            raise WidebeamError(f"beam.end_tokens must be a list of up to {MAX_END_TOKENS} token ids, not {ends!r}")
        if not _is_list(self.terms) or not all(hasattr(t, "max_gain") and not isinstance(t, type) for t in self.terms):
            raise WidebeamError(f"terms must be a list of instances of engine.Term, not {self.terms!r}")

    def _check_combinations(self) -> None:
        needs = [(key, *_NEEDS[key]) for key in _NEEDS if getattr(self, key) != getattr(BeamSettings, key)]
        if self.algorithm != "beam":
            needs.append(("algorithm", "rule", [_IMPLIED[self.algorithm]["rule"]]))
        if self.algorithm == "best_first":  # with a length penalty, the best so far need not be the best
            needs.append(("algorithm", "alpha", [0]))
        if self.algorithm == "exact":
            needs.append(("algorithm", "n_best", [1]))
        if self.n_best == "all":
            needs.append(("n_best", "rule", ["classic"]))
        if self.mbr:
            needs.append(("mbr", "reverse_weight", [0]))
        for key, other, allowed in needs:
            if getattr(self, other) not in allowed:
                raise WidebeamError(
                    f"beam.{key}={getattr(self, key)} can't be combined with beam.{other}={getattr(self, other)}: "
                    f"it needs beam.{other}={' or '.join(map(str, allowed))}"
                )
        if isinstance(self.n_best, int) and self.n_best > self.B:
            raise WidebeamError(f"beam.n_best={self.n_best} is more than beam.B={self.B}")
        if self.max_len is not None and self.min_len > self.max_len:
            raise WidebeamError(f"beam.min_len={self.min_len} is more than beam.max_len={self.max_len}")
        if self.algorithm in ("best_first", "exact") and (rising := [t for t in self.terms if t.max_gain > 0]):
            raise WidebeamError(
                f"beam.algorithm={self.algorithm} needs scores that never rise: if {type(rising[0]).__name__} only "
                "lowers them, say so in it with max_gain = 0"
            )
        if self.end_tokens is not None and not self.end_tokens and not self.traits.cap_finishes:
            raise WidebeamError(
                f"under beam.rule={self.rule} an output must end in a token, but beam.end_tokens is empty"
            )
        if self.B % self.groups:
            raise WidebeamError(f"beam.B={self.B} must be a multiple of beam.groups={self.groups}")

    def _changed(self) -> dict[str, Any]:
        """The keys whose values differ from the defaults, if only in type."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {f.name: value for f, value in values if type(value) is not type(f.default) or value != f.default}

    @property
    def traits(self) -> type[Rule]:
        """The class of the rule, for what its attributes say about it."""
        return RULES[self.rule]

    def structure(self, rankings: Sequence[Ranking]) -> Hashable:
        """A key that is equal for searches that can share a batch.

        The settings that it leaves out are held per slot.
        """
        shared = [
            value for key, value in vars(self).items() if key not in ("alpha", "beta", "max_len", "seed", "terms")
        ]
        return repr(shared), tuple(map(_identity, self.terms)), len(rankings), any(ranking.beta for ranking in rankings)

    @property
    def ranking(self) -> Ranking:
        return Ranking(float(self.alpha), float(self.beta))

    @property
    def lanes(self) -> int:
        """How many searches share each sentence's B beams: its groups, or its samples."""
        return self.B if self.algorithm == "sample" else self.groups

    @property
    def reads_history(self) -> bool:
        """Whether a term looks at earlier tokens."""
        built_in = self.no_repeat_ngram or self.repetition_penalty != 1 or self.banned_sequences
        return bool(built_in) or any(term.reads_history for term in self.terms)

    @property
    def banned_words(self) -> list[str]:
        return [each for each in (*self.banned_tokens, *self.banned_sequences) if isinstance(each, str)]

    def without_words(self) -> "BeamSettings":
        """The search knows only token ids, so a pipeline replaces the banned words with a term."""
        return replace(self, banned_tokens=_ids(self.banned_tokens), banned_sequences=_ids(self.banned_sequences))

    def check_tokens(self, vocab_size: int, eos: int) -> None:
        named = {
            "banned_tokens": _ids(self.banned_tokens),
            "banned_sequences": [token for sequence in _ids(self.banned_sequences) for token in sequence],
            "end_tokens": self.end_tokens or (),
            "forced_first": [] if self.forced_first is None else [self.forced_first],
            "forced_last": [] if self.forced_last is None else [self.forced_last],
        }
        for name, tokens in named.items():
            for token in tokens:
                check_integer(f"a token id in beam.{name}", token, 0, vocab_size - 1)
        if not self.traits.cap_finishes and self.forced_last not in (None, *(ends := self.end_tokens or [eos])):
            raise WidebeamError(
                f"under beam.rule={self.rule} output ends in EOS, so beam.forced_last must be {ends[0]}"
            )

    def check_required(self) -> None:
        """Refuse a search that can't keep room in its beam for required terms."""
        if self.algorithm != "beam" or self.rule == "competing" or self.groups > 1 or self.prune_margin is not None:
            raise WidebeamError(
                "required terms need the beam's slots for themselves, so they can't be combined with "
                "another beam.algorithm, beam.rule=competing, beam.groups or beam.prune_margin"
            )

    def signature(self) -> str:
        """The main settings, and any other that is not at its default."""
        parts = [f"rule:{self.rule}", f"B:{self.B}", f"alpha:{self.alpha:g}", f"max_len:{self.max_len or 'auto'}"]
        for key, value in self._changed().items():
            if key == "terms" and value:
                parts.append(f"terms:{','.join(type(term).__name__ for term in value)}")
            elif key not in ("rule", "B", "alpha", "max_len") and value not in ([], getattr(BeamSettings, key)):
                parts.append(f"{key}:{str(value).lower().replace(' ', '')}")
        return "|".join(parts)


def resolve(given: Mapping[str, Any], model: Mapping[str, Any]) -> BeamSettings:
    """Take each key from the caller, else from the algorithm, the model or the rule. None means unset."""
    known = [field.name for field in fields(BeamSettings)]
    if unknown := sorted(set(given) - set(known)):
        raise WidebeamError(f"unknown setting {unknown[0]!r}: the beam settings are {', '.join(known)}")
    given = {key: value for key, value in given.items() if value is not None}
    algorithm = given.get("algorithm", "beam")
    check_choice("beam.algorithm", algorithm, _IMPLIED)
    inherited = {**model, **_IMPLIED[algorithm]}
    rule = given.get("rule", inherited.get("rule", BeamSettings.rule))
    check_choice("beam.rule", rule, RULES)
    inherited = {**RULES[rule].defaults, **inherited}
    if "alpha" in given and (formula := RULES[rule].formula_for_alpha):
        inherited["length_penalty"] = formula
    if rule != "transformers":
        inherited.pop("early_stopping", None)
    if isinstance(given.get("max_len"), int):  # the caller's cap outranks an inherited minimum
        inherited["min_len"] = min(inherited.get("min_len", 0), max(given["max_len"], 0))
    if algorithm == "sample":
        inherited |= {"B": _MBR_SAMPLES} if "mbr" in given else {"n_best": given.get("B", 1)}
    for key in _BANS:  # ids replace the checkpoint's own bans, but words are added to them
        if _is_list(bans := given.get(key)) and bans and not _ids(bans):
            given[key] = [*inherited.get(key, ()), *bans]
    if "diversity" in given and "groups" not in given:
        raise WidebeamError("beam.diversity has no effect without beam.groups")
    return BeamSettings(**{**inherited, **given})


def check_unresolved(given: Mapping[str, Any], required: bool = False) -> None:
    """Refuse settings that no model's defaults could make right."""
    groups = given.get("groups")
    width = MAX_B // groups * groups if isinstance(groups, int) and 0 < groups <= MAX_B else MAX_B
    try:
        settings = resolve(given, {"B": width})
    except WidebeamError as error:
        try:
            settings = resolve(given, {"B": width, "rule": "transformers"})
        except WidebeamError:
            raise error from None
    if required:
        settings.check_required()


def _identity(term: object) -> Hashable:
    """A key under which equal terms share their slots and graphs. A term that can't be hashed shares with no other."""
    try:
        return hash(term), term
    except TypeError:
        return id(term)


def _ids(bans: Sequence[Any]) -> list[Any]:
    return [each for each in bans if not isinstance(each, str)]


def _is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, list | tuple)
