"""The files of a model folder, and what to tell a user who names a folder that lacks some. Nothing here needs torch."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine.errors import WidebeamError

CONFIG, TOKENIZER = "config.json", "tokenizer.json"
GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
ADDED_TOKENS, SPECIAL_TOKENS_MAP, CHAT_TEMPLATE = "added_tokens.json", "special_tokens_map.json", "chat_template.jinja"
WEIGHT_FORMATS = ("model.safetensors", "pytorch_model.bin")

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FORMATS = ("adapter_model.safetensors", "adapter_model.bin")

# Each form in which a tokeniser is saved, with its files. The first form that is whole is the one that is read.
TOKENIZER_FORMS = {
    "marian": ("source.spm", "target.spm", "vocab.json"),
    "m2m100": ("sentencepiece.bpe.model", "vocab.json"),
    "tokenizers": (TOKENIZER,),
    "spiece": ("spiece.model",),
    "mbart": ("sentencepiece.bpe.model",),
    "byte_level": ("vocab.json", "merges.txt"),
    "word_piece": ("vocab.txt",),
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise WidebeamError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise WidebeamError(f"{path} must hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def is_model(folder: Path) -> bool:
    """Whether the folder holds a finished model, ours or Hugging Face's."""
    return (folder / CONFIG).is_file() and any(any(folder.glob(p)) for p in ("*.safetensors", "pytorch_model*.bin"))


def is_adapter(folder: Path, available: Callable[[Path], bool] = Path.is_file) -> bool:
    """Whether the folder holds a PEFT adapter. Whole weights beside one are taken to have it merged in."""
    has_adapter = (folder / ADAPTER_CONFIG).is_file() and bool(weight_files(folder, available, ADAPTER_FORMATS))
    return has_adapter and not weight_files(folder, available)


def is_ours(folder: Path) -> bool:
    return "widebeam_format" in read_optional_json(folder / CONFIG)


def tokenizer_form(folder: Path) -> str | None:
    whole = (form for form, files in TOKENIZER_FORMS.items() if all((folder / file).is_file() for file in files))
    # Other families have a file of the same name as mBART's, but number its pieces in other ways.
    return next((form for form in whole if form != "mbart" or _model_type(folder) == "mbart"), None)


def _model_type(folder: Path) -> object:
    return read_optional_json(folder / CONFIG).get("model_type")


def weight_files(
    folder: Path, available: Callable[[Path], bool] = Path.is_file, formats: tuple[str, ...] = WEIGHT_FORMATS
) -> list[Path]:
    """The files of the first format whose weights are all available. An index of shards must be in the folder."""
    for name in formats:
        shards = read_optional_json(folder / f"{name}.index.json").get("weight_map", {}).values()
        for files in ([folder / name], sorted({folder / Path(shard).name for shard in shards})):
            if files and all(map(available, files)):
                return files
    return []


def why_not_a_model(folder: Path) -> str:
    problem = f"{folder} is not a model folder"
    if any(folder.glob("*.ckpt")):
        return f"{problem}. Its training has not finished: go on with resume=true."
    if (folder / ADAPTER_CONFIG).is_file():
        return f"{problem}: it has a PEFT adapter's {ADAPTER_CONFIG}, but no {ADAPTER_FORMATS[0]}"
    if inside := _models_inside(folder):
        return f"{problem}, but it holds {len(inside)}: you probably meant checkpoint={_likeliest(inside)}"
    return f"{problem}: it needs a {CONFIG} and weights"


def why_no_tokenizer(folder: Path) -> str:
    """A Trainer saves the tokeniser only if it was given one, and scripts often save it in the folder above."""
    problem = f"{folder} has no tokeniser ({TOKENIZER}, or the files of an older form)"
    nearby = [other for other in (*reversed(_models_inside(folder)), folder.resolve().parent) if tokenizer_form(other)]
    origin = nearby[0] if nearby else read_optional_json(folder / CONFIG).get("_name_or_path") or "BASE_MODEL"
    return (
        f"{problem}. Save the one that the model was trained with beside it: "
        f"transformers.AutoTokenizer.from_pretrained({str(origin)!r}).save_pretrained({str(folder)!r})"
    )


def _models_inside(folder: Path) -> list[Path]:
    """The model folders inside this one, ordered by number so that checkpoint-1000 comes after checkpoint-500."""
    configured = {config.parent for name in (CONFIG, ADAPTER_CONFIG) for config in folder.glob(f"*/{name}")}
    models = [each for each in configured if is_model(each) or is_adapter(each)]
    return sorted(models, key=lambda model: ([int(n) for n in re.findall("[0-9]+", model.name)], model.name))


def _likeliest(models: list[Path]) -> Path:
    """The checkpoint that a Trainer found best, or else the last."""
    best = read_optional_json(models[-1] / "trainer_state.json").get("best_model_checkpoint")
    return next((model for model in models if model.name == Path(str(best)).name), models[-1])
