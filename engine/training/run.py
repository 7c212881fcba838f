"""One training run, from an empty folder to a finished model."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from engine.checkpoints import folder, held_out, runs
from engine.errors import WidebeamError
from engine.io.outputs import claim_folder, write_text
from engine.io.paths import is_empty
from engine.training import corpus, start
from engine.training.data import Batches
from engine.training.loggers import LoggerFactory, open_writer
from engine.training.module import CHECKPOINT, Seq2Seq
from engine.training.settings import Recipe
from engine.training.tokens import Tokens
from engine.training.trainer import Hardware, make_trainer
from engine.training.validation import Validation

_MAY_MOVE = ("data.dir", "data.file", "data.val_file", "data.test_file")  # only their text must stay the same
# A key of training.json. A run without it keeps its unencodable pairs, so that it resumes with the same batches.
_CHECK_ENCODABLE = "check_encodable"

log = logging.getLogger(__name__)


def stored_recipe(output: Path) -> Recipe:
    return Recipe.from_dict(runs.record(output)["recipe"])


def train(
    recipe: Recipe, output: Path, resume: bool, hardware: Hardware, create_logger: LoggerFactory | None = None
) -> str:
    """Train into `output`, and say how the model that was kept did on the validation set."""
    if resume and not (output / runs.RECIPE).is_file():
        raise WidebeamError(f"Nothing to resume: {output} holds no training run. Without resume=true, a new one starts")
    if hardware.leads:
        _check_free(output, resume)
    model = None if recipe.checkpoint is None else start.from_checkpoint(recipe)
    text = corpus.load(recipe.data, (model.info.source_lang, model.info.target_lang) if model else (None, None))
    validation = Validation(text.splits["val"], recipe, text.languages[1])
    record = _record(recipe, text) if hardware.leads else {}
    with _claim(output, record, resume) if hardware.leads else nullcontext():
        checkpoint = output / CHECKPOINT if (output / CHECKPOINT).is_file() else None
        model = model or start.new(recipe, text, checkpoint and output)
        check_encodable = checkpoint is None or runs.record(output).get(_CHECK_ENCODABLE, False)
        tokens = Tokens(text.splits["train"], model.tokenizer, model.info, recipe.data, check_encodable)
        batches = Batches(tokens, recipe, hardware.processes)
        model.fit(text.languages, *batches.tokens.lengths())
        module = Seq2Seq(model, recipe, batches, validation, output)
        if hardware.leads:  # nothing is written before this point, so a rejected corpus leaves no unfinished run
            write_text(output / runs.RECIPE, json.dumps(record | {_CHECK_ENCODABLE: check_encodable}, indent=2) + "\n")
            runs.remember(output)
            model.begin(output)
            _write_generated_text(output, text)
            log.info(
                f"Training {model.title} of {sum(p.numel() for p in module.parameters()):,} weights on "
                f"{len(batches.tokens.usable):,} pairs for {batches.steps:,} steps, into {output}"
            )
        del text
        with open_writer(create_logger if hardware.leads else None, _flatten_recipe(recipe)) as writer:
            module.curves.writer = writer
            _fit_module(module, hardware, checkpoint)
            writer.log_summary({f"best_val_{validation.key}": module.best_score}, batches.steps)
        if hardware.leads:
            module.curves.write_plot(output, validation.label, module.best_score)
            model.finish(output)
    return module.outcome()


def _fit_module(module: Seq2Seq, hardware: Hardware, checkpoint: Path | None) -> None:
    try:
        trainer = make_trainer(module.output, module.batches, hardware)
        trainer.fit(module, module.batches, ckpt_path=checkpoint, weights_only=True)
    except RuntimeError as error:
        if hardware.processes == 1 or not re.search("gloo|nccl|connection", str(error), re.IGNORECASE):
            raise
        raise WidebeamError(f"lost contact with another process: resume=true goes on ({error})") from None


def _check_free(output: Path, resume: bool) -> None:
    if (output / folder.CONFIG).exists():
        raise WidebeamError(f"{output} holds a finished model, which is never overwritten: choose another output=")
    if (output / runs.RECIPE).exists():
        if not resume and (output / CHECKPOINT).exists():
            raise WidebeamError(f"{output} holds an unfinished run: add resume=true, or choose another output=")
    elif not is_empty(output):
        raise WidebeamError(f"{output} is not an empty folder: choose another output=")


def _record(recipe: Recipe, text: corpus.Corpus) -> dict:
    """What training.json holds."""
    digest = hashlib.sha256()
    for source, target in chain(text.splits["train"], text.splits["val"]):
        digest.update(f"{source}\n{target}\n".encode())
    return {
        "widebeam_format": runs.FORMAT_VERSION,
        "recipe": asdict(recipe),
        "data_sha256": digest.hexdigest(),
        held_out.KEY: text.held_out,
    }


@contextmanager
def _claim(output: Path, record: dict, resume: bool) -> Iterator[None]:
    with claim_folder(output):
        _check_free(output, resume)
        if (output / CHECKPOINT).exists():
            _check_same(runs.record(output), record, output)
        yield


def _flatten_recipe(recipe: Recipe) -> dict[str, object]:
    """The recipe's values by the keys of the command line, such as `train.epochs`."""
    values = asdict(recipe)
    groups = {group: values.pop(group) for group in ("data", "model", "train")}
    return values | {f"{group}.{key}": value for group in groups for key, value in groups[group].items()}


def _check_same(stored: dict, asked: dict, output: Path) -> None:
    before, now = (_flatten_recipe(Recipe.from_dict(record["recipe"])) for record in (stored, asked))
    if changed := [f"{key}={value}" for key, value in before.items() if key not in _MAY_MOVE and now.get(key) != value]:
        raise WidebeamError(f"{output} was started with {', '.join(changed)}: resume with those settings, or with none")
    if stored["data_sha256"] != asked["data_sha256"]:
        raise WidebeamError(f"the corpus has changed since {output} was started, so it can't be resumed")


def _write_generated_text(output: Path, text: corpus.Corpus) -> None:
    for split in ("val", "test"):
        if not text.held_out:
            held_out.write_copy(output, split, text.splits[split])
        elif split in text.splits or not (output / CHECKPOINT).exists():  # an earlier start here may have left a copy
            held_out.remove_copy(output, split)
