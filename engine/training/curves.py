"""A run's loss, learning rate and validation score by step: as a table, as a plot, and in its logger."""

from pathlib import Path
from typing import Any

from engine.io.outputs import replacing, write_lines
from engine.training.loggers import MetricsWriter

TABLE_FILE, PLOT_FILE = "curves.csv", "curves.png"


class Curves:
    def __init__(self, metric_key: str) -> None:
        self.columns = ("step", "loss", "learning_rate", f"val_{metric_key}")
        self.rows: list[list[Any]] = []  # None where a value was not measured. resume.ckpt stores them in this form
        self.writer = MetricsWriter()

    def add_training(self, step: int, loss: float, learning_rate: float) -> None:
        self.rows.append([step, loss, learning_rate, None])
        self._log_row(self.rows[-1])

    def add_validation(self, step: int, score: float) -> None:
        if not self.rows or self.rows[-1][0] != step:
            self.rows.append([step, None, None, None])
        self.rows[-1][-1] = score
        self._log_row([step, None, None, score])
        self.writer.flush()

    def restore(self, rows: list[list[Any]]) -> None:
        """Take the rows of a checkpoint. They are logged again, because every start of a run has a new log."""
        self.rows = rows
        for row in rows:
            self._log_row(row)

    def _log_row(self, row: list[Any]) -> None:
        metrics = {name: value for name, value in zip(self.columns, row, strict=True) if value is not None}
        step = metrics.pop("step")
        self.writer.log_metrics(metrics, step)

    def write_table(self, output_directory: Path) -> None:
        lines = [",".join("" if value is None else f"{value:.8g}" for value in row) for row in self.rows]
        write_lines(output_directory / TABLE_FILE, [",".join(self.columns), *lines])

    def write_plot(self, output_directory: Path, metric_label: str, best_score: float) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(12, 3.6))
        figure.subplots_adjust(left=0.06, right=0.98, bottom=0.15, top=0.9, wspace=0.28)
        loss_axes, validation_axes, rate_axes = figure.subplots(1, 3, sharex=True)
        panels = (
            (loss_axes, "Training loss"),
            (rate_axes, "Learning rate"),
            (validation_axes, f"Validation {metric_label}"),
        )
        for column, (axes, title) in enumerate(panels, 1):
            points = [(row[0], row[column]) for row in self.rows if row[column] is not None]
            axes.plot(*zip(*points, strict=True), marker="." if len(points) < 100 else "")
            axes.set(title=title, xlabel="Step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.grid(alpha=0.3)
        for step in [row[0] for row in self.rows if row[-1] == best_score][-1:]:  # a tie keeps the later weights
            label = f"Kept: {best_score:.4g} at step {step:,}"
            validation_axes.plot(step, best_score, "*", color="tab:red", markersize=12, label=label)
            validation_axes.legend()
        with replacing(output_directory / PLOT_FILE) as temp_path:
            figure.savefig(temp_path, format="png")
