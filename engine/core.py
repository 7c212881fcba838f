"""The token-level engine under `Translator`, `Transcriber` and `accelerate`: requests in, outcomes out."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from engine.models.protocol import ModelInfo
from engine.runtime import devices, memory_planner
from engine.runtime.cancellation import current_scope
from engine.runtime.eval_mode import EvalMode
from engine.runtime.jobs import CallerThreadExecutor, Indices, Job
from engine.runtime.settings import RuntimeSettings
from engine.runtime.worker_pool import WorkerPool
from engine.search.requests import LoadedModel, Request
from engine.search.settings import BeamSettings, Ranking
from engine.tokenization.token_bytes import Spellings

RemoteRank = Callable[[Job, Indices], None]
"""Sends some of a job's requests to another process, which puts their outputs in the job later."""

_STREAM_LINES_PER_CPU_WORKER = 512
_STREAM_LINES_PER_GPU = 8192


class Engine:
    """Thread-safe. Requests from different threads share a batch if their settings are compatible."""

    def __init__(
        self,
        network: Any,
        info: ModelInfo,
        settings: RuntimeSettings,
        *,
        tokenizer: Any = None,
        anti_lm: tuple[Any, Sequence[int]] | None = None,
        convert_weights: bool = False,
        preferred_precisions: Sequence[str] = devices.DECODING_PRECISIONS,
    ) -> None:
        """With `convert_weights`, `network` is moved to the device and converted to the precision, in place.

        Only target prefixes, lexical constraints and hotwords need the `tokenizer`.
        """
        device = devices.choose_device(str(settings.device))
        self.precision = devices.choose_precision(settings.precision, device, info, preferred_precisions)
        self.settings = settings
        self.model = LoadedModel(network, info, device, Spellings(tokenizer, info.vocab_size, info.eos), anti_lm)
        if convert_weights:
            devices.prepare(network, device, self.precision)
        self.remote_ranks: list[RemoteRank] = []
        self.reset_workers()

    def reset_workers(self) -> None:
        """Start again with no threads and no buffers, as a forked or unpickled engine must."""
        self.config = memory_planner.select_config(self.model, self.precision, self.settings)
        self.worker_pool = WorkerPool(self.model, self.precision, self.settings, self.config)
        self._eval_mode = EvalMode([self.model.network, *(self.model.anti_lm or ())])

    def __getstate__(self) -> tuple[LoadedModel, str, RuntimeSettings]:
        return self.model, self.precision, self.settings

    def __setstate__(self, state: tuple[LoadedModel, str, RuntimeSettings]) -> None:
        self.model, self.precision, self.settings = state
        self.remote_ranks = []
        self.reset_workers()

    @property
    def stream_batch_size(self) -> int:
        """The number of lines of a stream that are worth submitting together."""
        cpu_line_count = _STREAM_LINES_PER_CPU_WORKER * self.worker_pool.worker_count
        return (_STREAM_LINES_PER_GPU if self.config.is_gpu else cpu_line_count) * (1 + len(self.remote_ranks))

    def submit(
        self,
        requests: Sequence[Request],
        settings: BeamSettings,
        rankings: Sequence[Ranking],
        executor: CallerThreadExecutor | None = None,
    ) -> Job:
        """Start one search for each request, and return without waiting.

        With an `executor`, all the requests run in one batch, whatever memory that takes.
        """
        if self.worker_pool.process_id != os.getpid():
            self.reset_workers()
        self._eval_mode.acquire()
        job = Job(requests, settings, rankings, self._eval_mode.release, executor)
        if not requests:
            job.cancel()
            return job
        if scope := current_scope.get():
            scope.add_job(job)
        if self.model.device.type == "cuda":
            job.caller_event = torch.cuda.current_stream(self.model.device).record_event()
        if self.remote_ranks and not job.is_gang_scheduled:
            self._distribute_requests(job)
        self.worker_pool.add_job(job, allows_priority=scope is not None)
        return job

    def _distribute_requests(self, job: Job) -> None:
        rank_count = 1 + len(self.remote_ranks)
        indices = job.waiting_indices
        job.waiting_indices = indices[::rank_count]
        for rank, send_requests in enumerate(self.remote_ranks, 1):
            send_requests(job, indices[rank::rank_count])

    def shutdown(self, *, cancel_jobs: bool) -> None:
        """No more jobs will be submitted. The threads exit once they are idle."""
        self.worker_pool.shutdown(cancel_jobs)
