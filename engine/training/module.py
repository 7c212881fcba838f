"""The Lightning module, for every architecture."""

import math
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from engine.errors import WidebeamError
from engine.kernels.memory import Download
from engine.training.curves import Curves
from engine.training.data import Batch, Batches
from engine.training.gradients import Gradients
from engine.training.settings import Recipe
from engine.training.start import Trainee
from engine.training.validation import Validation

CHECKPOINT = "resume.ckpt"
_LOG_EVERY = 20
_MIXED = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Seq2Seq(pl.LightningModule):
    """Trains one network. At each check it validates, keeps the weights if they are the best, and saves.

    Lightning runs the loop, the optimiser and the schedule. `Gradients` does the rest of a step, so that it can be
    captured whole.
    """

    def __init__(self, model: Trainee, recipe: Recipe, batches: Batches, validation: Validation, output: Path) -> None:
        super().__init__()
        self.trainee, self.network, self.recipe = model, model.network, recipe
        self.batches, self.validation, self.output = batches, validation, output
        self.best = -math.inf  # the merit of the weights that are kept
        self.curves = Curves(validation.key)
        self.shown: dict[str, str] = {}  # beside the progress bar
        self._losses: list[Tensor] = []  # since the last row of the curves
        self._unread: list[tuple[int, Download, float]] = []  # rows whose loss is on its way from the device

    def configure_optimizers(self) -> Any:
        schedule, steps = self.recipe.train, self.batches.steps
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": schedule.weight_decay},
            {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
        ]
        rate = schedule.learning_rate or self.trainee.learning_rate
        optimizer = torch.optim.AdamW(groups, rate, betas=(0.9, 0.98), fused=True)
        rising = max(1.0, schedule.warmup * steps)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / rising, (steps - step) / max(1.0, steps - rising))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_fit_start(self) -> None:
        self.batches.fixed = Gradients.are_captured(self.network)  # before Lightning asks for the first batch

    def on_train_start(self) -> None:
        mixed, scaler = _MIXED.get(self.trainer.precision), getattr(self.trainer.precision_plugin, "scaler", None)
        smoothing = self.recipe.train.label_smoothing
        self.gradients = Gradients(self.network, smoothing, mixed, scaler, self.trainee.fixed_token)
        if self.recipe.checkpoint is not None and not self.curves.rows:  # the model to beat
            self._validate()

    def training_step(self, batches: list[Batch]) -> Tensor:
        # Dropout's masks follow from the step, not from where the run was resumed.
        # `torch.manual_seed` would also format a stack trace for each unused device type, which takes milliseconds.
        on_gpu = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        generator.manual_seed(hash((self.recipe.seed, self.global_step, self.global_rank)) % 2**32)
        self._losses.append(
            self.gradients(batches, torch.distributed.all_reduce if self.trainer.world_size > 1 else None)
        )
        return self._losses[-1]

    def backward(self, *_: Any, **__: Any) -> None:
        """`training_step` has done it."""

    def optimizer_zero_grad(self, *_: Any, **__: Any) -> None:
        """Lightning calls this after `training_step`, when the gradients are already the new ones."""

    def on_train_batch_end(self, *_: Any) -> None:
        is_check = self.global_step % self.batches.check_every == 0 or self.global_step == self.batches.steps
        if not is_check and self.global_step % _LOG_EVERY:
            return
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self._unread.append((self.global_step, Download(torch.stack(self._losses).mean()), rate))
        self._losses.clear()
        while len(self._unread) > (self.gradients.captures and not is_check):  # a GPU is left a row to work on
            self._read_row()
        if is_check:
            self._validate()
            self.trainer.save_checkpoint(self.output / CHECKPOINT)

    def _read_row(self) -> None:
        step, download, rate = self._unread.pop(0)
        if not math.isfinite(loss := float(download.wait())):
            raise WidebeamError(f"the loss is {loss} at step {step}: lower train.learning_rate")
        self.curves.add_training(step, loss, rate)
        self.shown["loss"] = f"{loss:.2f}"

    def _validate(self) -> None:
        score = self.validation(self.trainee)
        self.curves.add_validation(self.global_step, score)
        self.shown[f"val {self.validation.label}"] = self.validation.shown(score)
        merit = self.validation.merit(score)
        improved, self.best = merit >= self.best, max(merit, self.best)
        if self.trainer.is_global_zero:
            if improved:
                self.trainee.save_weights(self.output)
            self.curves.write_table(self.output)

    @property
    def best_score(self) -> float:
        """The validation score of the weights that are kept."""
        return self.validation.merit(self.best)

    def outcome(self) -> str:
        """The score of the model that is kept, and that of the one that it started from."""
        validation, first = self.validation, self.curves.rows[0]
        kept = f"{validation.label} {validation.shown(self.best_score)}"
        if first[0] != 0 or first[-1] is None:
            return kept
        if validation.merit(first[-1]) == self.best:
            return f"{kept} (training did not improve on the starting model)"
        return f"{kept} (the starting model had {validation.shown(first[-1])})"

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["widebeam"] = {"best": self.best, "curves": self.curves.rows}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.best = checkpoint["widebeam"]["best"]
        self.curves.restore(checkpoint["widebeam"]["curves"])
        for group in checkpoint["optimizer_states"][0]["param_groups"]:
            group["fused"] = True  # a GPU run that was saved in format 1 did not use the fused optimiser
