"""What to train, on what, and how. Each key has its default and its explanation in conf/."""

from dataclasses import dataclass, fields
from typing import Any, TypeVar

from engine.checkpoints.settings import ModelSettings
from engine.errors import WidebeamError, check_choice, check_integer, check_number

_Side = TypeVar("_Side")

MODEL_KEYS = ("revision", "subfolder", "task", "source_prefix", "source_lang", "target_lang")
"""Those of `ModelSettings` that say which model training starts from, and how its sources are framed."""


@dataclass(frozen=True)
class DataSettings:
    name: str
    dir: str | None
    file: str | None
    val_file: str | None
    test_file: str | None
    split_seed: int
    source: str | None
    target: str | None
    encoding: str
    vocab_size: int
    max_tokens: int
    truncate: bool
    vocabulary: str | None
    role: str

    def __post_init__(self) -> None:
        check_choice("data.name", self.name, ["toy", "dialogue", "files", "multi30k"])
        check_choice("data.role", self.role, ["forward", "reverse", "lm"])
        check_integer("data.vocab_size", self.vocab_size, 16, 1_000_000)
        check_integer("data.max_tokens", self.max_tokens, 2, 1024)
        check_integer("data.split_seed", self.split_seed, 0)
        if self.name == "files" and (self.dir is None) == (self.file is None):
            raise WidebeamError(
                "data=files needs either data.file=FILE, a table of pairs, or data.dir=FOLDER, holding train, val and "
                "test files for each language"
            )
        if self.name != "files" and self.file is not None:
            raise WidebeamError(f"data.file is set, but data={self.name} is another corpus: use data=files")
        if self.name in ("toy", "dialogue") and self.dir is not None:
            raise WidebeamError(
                f"data.dir is set, but data={self.name} reads no files: add data=files or data=multi30k"
            )
        if self.file is None and (self.val_file or self.test_file):
            raise WidebeamError("data.val_file and data.test_file go with data.file")
        if self.file is None and not (self.source and self.target):
            raise WidebeamError("data.source and data.target must name the two languages")
        if self.name in ("toy", "multi30k") and {self.source, self.target} != {"en", "de"}:
            raise WidebeamError(f"data={self.name} has en and de, not {self.source} and {self.target}")
        if self.source is not None and self.source == self.target:
            raise WidebeamError(f"data.source and data.target are both {self.source}")

    def directed(self, source: _Side, target: _Side) -> tuple[_Side, _Side]:
        """Put the corpus's two sides in order: the one that the model reads, and then the one that it writes."""
        return (target, source) if self.role == "reverse" else (source, target)


@dataclass(frozen=True, kw_only=True)
class GRUShape:
    architecture: str = "gru"
    width: int
    dropout: float

    def __post_init__(self) -> None:
        _check_shape(self)


@dataclass(frozen=True, kw_only=True)
class TransformerShape:
    architecture: str = "transformer"
    width: int
    heads: int
    hidden: int
    encoder_layers: int
    decoder_layers: int
    dropout: float

    def __post_init__(self) -> None:
        _check_shape(self)
        for name in ("heads", "hidden", "encoder_layers", "decoder_layers"):
            check_integer(f"model.{name}", getattr(self, name), 1)
        if self.width % self.heads:
            raise WidebeamError(f"model.width={self.width} must be a multiple of model.heads={self.heads}")


@dataclass(frozen=True, kw_only=True)
class PretrainedShape:
    """For fine-tuning, where the shape is that of the checkpoint that training starts from."""

    architecture: str = "pretrained"
    dropout: float | None  # unset, the checkpoint's own

    def __post_init__(self) -> None:
        check_number("model.dropout", self.dropout or 0, 0, 0.9)


def _check_shape(shape: GRUShape | TransformerShape) -> None:
    check_choice("model.architecture", shape.architecture, [type(shape).architecture])
    check_integer("model.width", shape.width, 4)
    check_number("model.dropout", shape.dropout, 0, 0.9)
    if shape.width % 2:
        raise WidebeamError(f"model.width must be even, not {shape.width}")


SHAPES: dict[str, Any] = {"gru": GRUShape, "transformer": TransformerShape, "pretrained": PretrainedShape}


@dataclass(frozen=True)
class Schedule:
    epochs: float
    batch_tokens: int
    accumulate: int
    learning_rate: float | None  # unset, one that suits the starting model
    warmup: float
    weight_decay: float
    label_smoothing: float
    check_every: int | None

    def __post_init__(self) -> None:
        check_number("train.epochs", self.epochs, 1e-6)
        check_integer("train.batch_tokens", self.batch_tokens, 1)
        check_integer("train.accumulate", self.accumulate, 1, 10_000)
        if self.learning_rate is not None:
            check_number("train.learning_rate", self.learning_rate, 1e-9)
        check_number("train.warmup", self.warmup, 0, 0.99)
        check_number("train.weight_decay", self.weight_decay, 0)
        check_number("train.label_smoothing", self.label_smoothing, 0, 0.9)
        if self.check_every is not None:
            check_integer("train.check_every", self.check_every, 1)


@dataclass(frozen=True)
class Recipe:
    """All that decides the trained weights."""

    data: DataSettings
    model: GRUShape | TransformerShape | PretrainedShape
    train: Schedule
    seed: int

    checkpoint: str | None = None  # the model to start from. The next six are `ModelSettings` for it
    revision: str | None = None
    subfolder: str | None = None
    task: str | None = None
    source_prefix: str | None = None
    source_lang: str | None = None
    target_lang: str | None = None

    metric: str | None = None  # chooses the weights to keep. With the next three, it makes `MetricSettings`
    lower_is_better: bool = False
    tokenize: str | None = None
    lowercase: bool = False

    def __post_init__(self) -> None:
        check_integer("seed", self.seed, 0, 2**31)
        if self.data.role == "lm" and (self.metric or self.checkpoint):
            raise WidebeamError(
                "data.role=lm trains a new model and judges it by perplexity: drop metric and checkpoint"
            )
        if self.checkpoint is not None:
            if not isinstance(self.model, PretrainedShape):
                raise WidebeamError(
                    f"checkpoint= brings its own architecture, so can't go with a new {self.model.architecture}: "
                    "use recipe=finetune, and no model="
                )
            if self.data.vocabulary is not None:
                raise WidebeamError("checkpoint= brings its own vocabulary, so can't go with data.vocabulary=")
        elif isinstance(self.model, PretrainedShape):
            raise WidebeamError("fine-tuning needs checkpoint=, the model to start from")
        elif given := [key for key in MODEL_KEYS if getattr(self, key) is not None]:
            raise WidebeamError(f"{given[0]}= describes the model to start from, so it needs checkpoint=")

    @property
    def model_settings(self) -> ModelSettings:
        return ModelSettings(**{key: getattr(self, key) for key in MODEL_KEYS})

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Recipe":
        check_choice("model.architecture", values["model"]["architecture"], SHAPES)
        groups = {"data": DataSettings, "model": SHAPES[values["model"]["architecture"]], "train": Schedule}
        given = {field.name: values[field.name] for field in fields(cls) if field.name in values}
        return cls(**given | {name: group(**values[name]) for name, group in groups.items()})
