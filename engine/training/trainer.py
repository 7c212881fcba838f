"""Setting up Lightning's Trainer."""

import io
import logging
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.strategies import DDPStrategy
from tqdm import tqdm

from engine.errors import WidebeamError, check_choice
from engine.io.outputs import replacing
from engine.runtime import launch
from engine.runtime.devices import choose_device, choose_precision
from engine.runtime.settings import check_device
from engine.training.data import Batches

_LIGHTNING_PRECISION: dict[str, Any] = {"float32": "32-true", "float16": "16-mixed", "bfloat16": "bf16-mixed"}


@dataclass(frozen=True)
class Hardware:
    device: str = "auto"
    precision: str = "auto"  # mixed on a GPU, float32 on a CPU

    def __post_init__(self) -> None:
        check_device(self.device)
        check_choice("precision, in training,", self.precision, ["auto", *_LIGHTNING_PRECISION])
        if choose_device(self.device).type == "cpu" and self.precision == "float16":
            raise WidebeamError("training in float16 needs a GPU")

    @property
    def processes(self) -> int:
        """How many `torchrun` started."""
        return launch.get_world_size()

    @property
    def leads(self) -> bool:
        return launch.get_rank() == 0


class _AtomicIO(TorchCheckpointIO):
    """Lightning's own write goes through the system's temporary folder, which may be on another disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        content = io.BytesIO()  # writing a file itself, torch would hide a full disk behind an internal error
        torch.save(checkpoint, content)
        with replacing(Path(path)) as scratch:
            scratch.write_bytes(content.getvalue())  # a view would outlive `content` in an error's traceback


class _Processes(DDPStrategy):
    """Lightning joins the processes, and `Gradients` sums over them. DDP's own hooks can't be captured in a graph."""

    def configure_ddp(self) -> None:
        """The processes start from the same weights, by their seed or their checkpoint."""


class _Progress(pl.Callback):
    """One bar for the whole run."""

    bar: Any = None

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.bar = tqdm(
            total=trainer.max_steps, initial=trainer.global_step, unit="step", disable=not trainer.is_global_zero
        )
        if not self.bar.disable and not os.isatty(2):
            self.bar.mininterval = self.bar.maxinterval = 10

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        self.bar.set_postfix(module.shown, refresh=False)
        self.bar.update()

    def on_train_end(self, trainer: pl.Trainer, module: Any) -> None:
        self.bar.set_postfix(module.shown)
        self.bar.close()

    def on_exception(self, trainer: pl.Trainer, module: Any, exception: BaseException) -> None:
        if self.bar is not None:  # so that the message gets a line of its own
            self.bar.close()


def make_trainer(output: Path, batches: Batches, hardware: Hardware) -> pl.Trainer:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in ("You.re resuming from a checkpoint that ended", ".*LeafSpec", "GPU available but not used"):
        warnings.filterwarnings("ignore", message)
    device = choose_device(hardware.device)
    precision = choose_precision(hardware.precision, device, batches.tokens.info, preferred=("bfloat16", "float16"))
    alone = hardware.processes == 1
    local = 1 if alone else int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return pl.Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" and alone else local,
        num_nodes=hardware.processes // local,
        strategy="auto" if alone else _Processes(),
        use_distributed_sampler=False,
        precision=_LIGHTNING_PRECISION[precision],
        max_steps=batches.steps,
        max_epochs=1,
        callbacks=[_Progress()],
        enable_checkpointing=False,
        # Left to itself, Lightning takes the variables of SLURM, LSF or MPI for a launch of several processes.
        plugins=[_AtomicIO(), LightningEnvironment()] if alone else [_AtomicIO()],
        default_root_dir=output,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
