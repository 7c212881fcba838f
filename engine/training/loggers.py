"""Writing one run's metrics to a Lightning logger."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.utilities import rank_zero_only

from engine.errors import WidebeamError
from engine.io.outputs import writing

LoggerFactory = Callable[[], Logger]


class MetricsWriter:
    """It takes Python numbers only. `LightningModule.log` takes tensors, and waits for the device to read them."""

    def __init__(self, logger: Logger | None = None, hyperparameters: Mapping[str, Any] | None = None) -> None:
        self._logger, self._hyperparameters = logger or DummyLogger(), dict(hyperparameters or {})

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        with self._convert_os_errors():
            self._logger.log_metrics(dict(metrics), step)

    def log_summary(self, metrics: Mapping[str, float], step: int) -> None:
        """Log the run's final metrics. TensorBoard shows hyperparameters only if they are logged with those."""
        with self._convert_os_errors():
            if isinstance(self._logger, TensorBoardLogger):
                self._logger.log_hyperparams(self._hyperparameters, dict(metrics), step)
            else:
                self._logger.log_metrics(dict(metrics), step)

    def flush(self) -> None:
        with self._convert_os_errors():
            self._logger.save()

    def close(self, succeeded: bool) -> None:
        with self._convert_os_errors():
            self._logger.finalize("success" if succeeded else "failed")
            if isinstance(self._logger, WandbLogger):  # Lightning leaves it open, and the next job would add to it
                self._logger.experiment.finish(exit_code=int(not succeeded))

    def _convert_os_errors(self) -> AbstractContextManager[None]:
        return writing(self._logger.save_dir or "the logs")


@contextmanager
def open_writer(create_logger: LoggerFactory | None, hyperparameters: Mapping[str, Any]) -> Iterator[MetricsWriter]:
    """With no `create_logger`, as on every rank but 0, the writer discards what it is given."""
    if create_logger is None:
        yield MetricsWriter()
        return
    # Lightning reads the rank from variables such as SLURM_PROCID, which a single process may have inherited.
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    with _ignore_tensorboard_thread_errors():
        writer = MetricsWriter(_start_logger(create_logger, hyperparameters), hyperparameters)
        try:
            yield writer
        except BaseException:
            with suppress(WidebeamError):  # on a full disk, the first error is the one to report
                writer.close(succeeded=False)
            raise
        writer.close(succeeded=True)


def _start_logger(create_logger: LoggerFactory, hyperparameters: Mapping[str, Any]) -> Logger:
    try:
        logger = create_logger()
        if isinstance(logger, WandbLogger):  # the other loggers create their own directory
            Path(logger.save_dir or ".").mkdir(parents=True, exist_ok=True)
        getattr(logger, "experiment", None)  # creates the files, or connects to the service
        if not isinstance(logger, TensorBoardLogger):
            logger.log_hyperparams(dict(hyperparameters))
    except Exception as error:  # each service has error classes of its own
        raise WidebeamError(f"cannot start the logger: {error}") from None
    return logger


@contextmanager
def _ignore_tensorboard_thread_errors() -> Iterator[None]:
    """Its writer thread prints a traceback for an error that the next call to the logger raises again."""
    original_hook = threading.excepthook

    def handle_error(arguments: threading.ExceptHookArgs) -> None:
        if not type(arguments.thread).__module__.startswith("tensorboard."):
            original_hook(arguments)

    threading.excepthook = handle_error
    try:
        yield
    finally:
        threading.excepthook = original_hook
