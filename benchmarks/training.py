"""Training's speed.

python -m benchmarks.training tuning   # a step of fine-tuning t5-small, beside transformers' Seq2SeqTrainer
python -m benchmarks.training counts   # the shapes, launches and waits of recipe=gpu's steps, found on a CPU
python -m benchmarks.training rate     # the steps a second of recipe=gpu, on a GPU if there is one
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import common
from benchmarks.simulation import Tape, simulated_gpu
from engine.cli.train import recipe_for
from engine.io.outputs import write_lines
from engine.training import corpus, loss, run, start
from engine.training.data import Batch, Batches
from engine.training.gradients import Gradients
from engine.training.module import Seq2Seq
from engine.training.tokens import Tokens
from engine.training.trainer import Hardware

_WAITS = ("_local_scalar_dense", "nonzero", "masked_select")


def gpu_recipe() -> list[str]:
    return ["data=multi30k", f"data.dir={common.data_folder() / 'multi30k'}", "recipe=gpu"]


class _Enough(BaseException):
    pass


def our_steps(keys: Sequence[str], count: int) -> tuple[list[float], Batches]:
    """The seconds from each step of `train.py` to the next, without its checks. On a GPU they are the host's."""
    clock, seen = list[float](), list[Batches]()

    def tick(module: Seq2Seq, *_: Any) -> None:
        if module.device.type == "cuda" and len(clock) in (0, count // 2, count):
            torch.cuda.synchronize()
        clock.append(time.perf_counter())
        seen.append(module.batches)
        if len(clock) > count:
            raise _Enough

    with (
        TemporaryDirectory() as folder,
        patch.object(pl.LightningModule, "on_train_batch_start", tick),
        patch.object(Seq2Seq, "_validate", lambda _: None),
        patch.object(run.runs, "remember", lambda _: None),
    ):
        try:
            run.train(recipe_for(*keys, "train.check_every=1000000"), Path(folder), False, Hardware())
        except _Enough:
            return [after - before for before, after in pairwise(clock)], seen[0]
    raise RuntimeError("the run has too few steps")


def padded(batch: Batch, pad: int) -> dict[str, Tensor]:
    """As transformers takes a batch."""
    lengths, _, sources, target_lengths, _, _, labels, _ = torch.from_numpy(batch.numbers).split(batch.shape.parts)
    ids, targets = (
        torch.nn.utils.rnn.pad_sequence(list(tokens.split(sizes.tolist())), batch_first=True, padding_value=filler)
        for tokens, sizes, filler in ((sources, lengths, pad), (labels, target_lengths, -100))
    )
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(ids.shape[1]) < lengths[:, None]).long(),
        "labels": targets,
    }


def their_steps(batches: Sequence[Batch], dropout: float) -> list[float]:
    import transformers

    clock = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            clock.append(time.perf_counter())

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(common.T5, dropout_rate=dropout)
    ready = [padded(batch, model.config.pad_token_id) for batch in batches]
    with TemporaryDirectory() as folder:
        arguments = transformers.Seq2SeqTrainingArguments(
            folder, max_steps=len(ready), save_strategy="no", use_cpu=True, disable_tqdm=True, learning_rate=5e-4
        )
        trainer = transformers.Seq2SeqTrainer(model, arguments, train_dataset=ready, callbacks=[Clock()])
        with patch.object(trainer, "get_train_dataloader", lambda: torch.utils.data.DataLoader(ready, None)):  # type: ignore[arg-type]
            trainer.train()
    return [after - before for before, after in pairwise(clock)]


def tuning(count: int = 5) -> dict[str, Any]:
    """The first step of each is left out. Each engine has its own default dropout, and then none."""
    pairs = zip(*common.corpus("captions-train", 5000), strict=True)
    write_lines(
        common.WORK / "pairs.tsv", ["en\tde", *("\t".join(" ".join(s.split()) for s in pair) for pair in pairs)]
    )
    keys, results = [f"checkpoint={common.T5}", f"task={common.TASK}", f"data.file={common.WORK / 'pairs.tsv'}"], {}
    for dropout in (0.1, 0.0):
        ours, batches = our_steps([*keys, f"model.dropout={dropout}"], count + 1)
        theirs = their_steps([batches.step(step)[0] for step in range(count + 2)], dropout)
        seconds = {"widebeam": statistics.mean(ours[1:]), "Seq2SeqTrainer": statistics.mean(theirs[1:])}
        results[f"dropout {dropout}"] = seconds | {"ratio": seconds["Seq2SeqTrainer"] / seconds["widebeam"]}
    return results


class Operations(TorchDispatchMode):
    """Counts the torch operations that compute, as opposed to making views. On a GPU each is a launch, or a few."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        inputs = {x.untyped_storage().data_ptr() for x in tree_leaves(args) if isinstance(x, Tensor)}
        is_view = all(x.untyped_storage().data_ptr() in inputs for x in tree_leaves(result) if isinstance(x, Tensor))
        if name in _WAITS:
            self.counts["waits"] += 1
        elif function._schema.is_mutable or not (is_view or "empty" in name):
            self.counts["launches"] += 1
        return result


def counts() -> dict[str, Any]:
    """Beside the plain step: padded batches, autograd's own gradients, and AdamW as it is by default on a GPU.

    The network has the recipe's layers, which decide the counts, but is narrow, so that this is quick.
    """
    recipe = recipe_for(*gpu_recipe(), "model.width=16", "model.hidden=16")
    text = corpus.load(recipe.data)
    model = start.new(recipe, text, None)
    batches = Batches(Tokens(text.splits["train"], model.tokenizer, model.info, recipe.data), recipe, 1)
    network, results = model.network, dict[str, Any]()

    def plain(batch: Batch) -> None:
        labels = torch.from_numpy(batch.numbers).split(batch.shape.parts)[-2]
        given = padded(batch, 0)
        inputs, lengths = given["labels"].clamp(min=0), (given["attention_mask"].sum(1), (given["labels"] >= 0).sum(1))
        with operations:
            optimizer.zero_grad()
            F.cross_entropy(
                network(given["input_ids"], lengths[0], inputs, lengths[1]), labels, label_smoothing=0.1
            ).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
            waits = operations.counts["waits"]
            optimizer.step()
        operations.counts["waits"] = waits  # AdamW reads only its counts of steps, which stay on the host
        operations.counts["launches"] += 5  # a copy to the device for each of the batch's tensors

    def ours(batch: Batch) -> None:
        with operations:
            gradients([batch])
            optimizer.step()
        operations.counts["launches"] += 1

    def measure(name: str, step: Callable[[Batch], None]) -> None:
        shapes = [batches.step(number)[0].shape for number in range(batches.steps)]
        operations.counts.clear()
        step(batches.step(0)[0])
        results[name] = {
            "shapes in the first 40 steps": len({shape[:3] for shape in shapes[:40]}),
            "shapes": len({shape[:3] for shape in shapes}),
            "shapes, with their numbers of rows": len(set(shapes)),
            "rows a step": statistics.mean(shape.source_rows + shape.target_rows for shape in shapes),
            "launches": operations.counts["launches"],
            "waits": operations.counts["waits"],
        }

    operations, optimizer = Operations(), torch.optim.AdamW(network.parameters(), foreach=True)
    plain(batches.step(0)[0])
    measure("plain", plain)
    optimizer, batches.fixed = torch.optim.AdamW(network.parameters(), fused=True), True
    as_on_a_gpu = patch.object(loss, "large_empty", lambda shape, dtype, _: torch.empty(shape, dtype=dtype))
    with simulated_gpu() as simulated, as_on_a_gpu:
        gradients = Gradients(network, 0.1)
        gradients(batches.step(0))
        optimizer.step()
        with patch.object(Tape, "replay", lambda _: operations.counts.update(launches=1)):
            measure("widebeam", ours)
    results["widebeam"]["operations in the graph"] = simulated.launches[0]
    return results | {"steps": batches.steps}


def rate(count: int = 600) -> dict[str, Any]:
    seconds, _ = our_steps(gpu_recipe(), count)
    later = seconds[count // 2 :]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    return {"device": device, "seconds for the first 40 steps": sum(seconds[:40]), "steps/s": len(later) / sum(later)}


def main() -> None:
    parts: dict[str, Callable[..., dict[str, Any]]] = {"tuning": tuning, "counts": counts, "rate": rate}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--steps", type=int, help="how many to time")
    options = parser.parse_args()
    common.save(f"training-{options.part}", parts[options.part](*filter(None, [options.steps])))


if __name__ == "__main__":
    main()
