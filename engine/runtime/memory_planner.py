"""How many slots and KV cache blocks a worker has, and how often it polls. None of it changes a result."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from engine import kernels
from engine.kernels.arguments import FIELDS
from engine.runtime.jobs import Indices, Job
from engine.runtime.settings import RuntimeSettings
from engine.search.requests import LoadedModel, Room
from engine.search.settings import BeamSettings


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    is_gpu: bool  # one worker drives the device, whatever the number of cores
    max_rows: int  # beams in a step. Matrix products gain nothing from more
    default_memory_mb: int  # for a model of t5-small's size. A larger one gets proportionally more
    max_blocks: int  # in the KV cache. Only a small model reaches this
    max_encoder_tokens: int  # in one pass of the encoder
    refill_ratio: int  # requests are admitted once there is space for one per so many running requests
    steps_per_poll: int  # between two copies of the mask of running requests
    max_pending_polls: int  # queued on the device before the host waits for the oldest
    uses_cuda_graphs: bool = False
    min_memory_mb: float = 0  # for a model of any size
    max_memory_mb: float = math.inf


CPU_CONFIG = SchedulerConfig(
    is_gpu=False,
    max_rows=640,
    default_memory_mb=112,
    max_blocks=1 << 14,
    max_encoder_tokens=1024,
    refill_ratio=8,
    steps_per_poll=1,
    max_pending_polls=0,
)
# A window of speech needs as many blocks as 50 sentences. The upper limit matters because every core has a worker.
CPU_SPEECH_CONFIG = replace(CPU_CONFIG, default_memory_mb=448, max_memory_mb=1536)
CPU_DECODER_ONLY_CONFIG = replace(CPU_CONFIG, min_memory_mb=384)  # its outputs are long, so few would fit in less
GPU_CONFIG = SchedulerConfig(
    is_gpu=True,
    max_rows=4096,
    default_memory_mb=2048,
    max_blocks=1 << 17,
    max_encoder_tokens=1 << 15,
    refill_ratio=4,
    steps_per_poll=2,
    max_pending_polls=1,
    uses_cuda_graphs=True,
)

_T5_SMALL_STEP_COST = 6144
_EXPECTED_CONTINUATION_LENGTH = 256  # tokens
_BEST_FIRST_CAPACITY_FACTOR = 8  # best-first search has one row per request, so it needs many more requests
_MIN_ROOM = Room(source=32, steps=64)


def select_config(model: LoadedModel, precision: str, settings: RuntimeSettings) -> SchedulerConfig:
    if model.device.type == "cpu":
        if model.info.is_speech:
            return CPU_SPEECH_CONFIG
        return CPU_DECODER_ONLY_CONFIG if model.info.decoder_only else CPU_CONFIG
    # The reference kernels read values in Python, so they can't be captured.
    has_triton = kernels.select_backend(model.device, getattr(torch, precision)) == "cuda"
    return replace(GPU_CONFIG, uses_cuda_graphs=settings.cuda_graphs and model.info.capturable and has_triton)


def _get_default_bytes(model: LoadedModel, config: SchedulerConfig) -> int:
    """Return one worker's memory when `memory_mb` is unset. On a GPU it is at most a third of the free memory."""
    megabytes = config.default_memory_mb * max(1, model.info.step_cost // _T5_SMALL_STEP_COST)
    default_bytes = int(min(max(megabytes, config.min_memory_mb), config.max_memory_mb)) << 20
    if model.device.type != "cuda":
        return default_bytes
    cached_bytes = torch.cuda.memory_reserved(model.device) - torch.cuda.memory_allocated(model.device)
    return min(default_bytes, (torch.cuda.mem_get_info(model.device)[0] + cached_bytes) // 3)


def _get_rows_per_slot(settings: BeamSettings) -> int:
    return 1 if settings.algorithm == "best_first" else settings.B


class MemoryPlanner:
    """Divides one worker's memory: at most a third for the slots' buffers, and the rest for the KV cache."""

    def __init__(
        self, model: LoadedModel, precision: str, config: SchedulerConfig, batch_size: int | None, max_bytes: int | None
    ) -> None:
        self.config = config
        self._info = model.info
        self._batch_size = batch_size
        self._has_persistent_graphs = config.uses_cuda_graphs and model.joins
        self._total_bytes = max_bytes or _get_default_bytes(model, config)
        self._best_first_factor = 1 if max_bytes else _BEST_FIRST_CAPACITY_FACTOR
        # For the slots of all cached batches together. Without `memory_mb`, only the number of batches is limited.
        self.max_slot_bytes = max_bytes // 3 if max_bytes else math.inf
        block_bytes = max(1, model.info.step_cost) * (4 if precision == "float32" else 2)
        self.block_count = max(1, min(self._total_bytes * 2 // 3 // block_bytes, config.max_blocks))

    def get_tree_block_count(self, settings: BeamSettings) -> int:
        return self.block_count * (self._best_first_factor if settings.algorithm == "best_first" else 1)

    def get_slot_count(self, job: Job, room: Room) -> int:
        requested_count = self._batch_size or self.config.max_rows // _get_rows_per_slot(job.settings)
        fitting_count = self._total_bytes // 3 // self.estimate_slot_bytes(job.settings, room)
        return max(1, min(requested_count, fitting_count, job.max_batch_size or fitting_count))

    def estimate_slot_bytes(self, settings: BeamSettings, room: Room) -> int:
        row_count = _get_rows_per_slot(settings)
        vocab_size = self._info.vocab_size
        logit_bytes = vocab_size * (4 + 4 * bool(room.phrases) + 11 * bool(room.choices))  # with masked copies
        candidate_bytes = min(row_count + 1, vocab_size) * 32 + (room.phrases + 5) * room.phrases * 128
        history_bytes = room.steps * (2 * FIELDS * 4 + 12 + 8 * room.source * settings.attention) + 4 * room.source
        history_bytes += 24 * room.context * settings.reads_history
        return row_count * (logit_bytes + candidate_bytes + history_bytes)

    def estimate_block_counts(self, job: Job, indices: Indices) -> Indices:
        """Return the blocks that each request should hold at its peak. If it needs more, a newer one is preempted."""
        settings = job.settings
        source_lengths = job.source_lengths[indices]
        typical_lengths = _EXPECTED_CONTINUATION_LENGTH if self._info.decoder_only else source_lengths
        output_lengths = np.minimum(job.max_steps[indices], np.maximum(typical_lengths, settings.min_len) + 10)
        if settings.algorithm == "best_first":  # a tree never frees a node
            output_blocks = settings.B * output_lengths
        else:  # beams share all but their last few positions
            node_budget = settings.node_budget * (settings.algorithm == "exact")
            output_blocks = np.maximum(output_lengths + 6 * settings.B, node_budget)
        return source_lengths * self._info.source_cost // max(1, self._info.step_cost) + output_blocks

    def plan_room(self, settings: BeamSettings, required: Room) -> Room:
        """Return buffer sizes that fit `required`, and the jobs that are likely to follow."""
        info = self._info
        room = (required | _MIN_ROOM).rounded()
        if self._has_persistent_graphs and not settings.attention:  # larger buffers would need new graphs
            default_max_steps = info.published_steps or int(info.cap_slope * info.max_source) + info.cap_offset
            room |= Room(info.max_source, (settings.max_len or default_max_steps) + 2)
            if not (settings.reads_history or room.choices):  # the context then takes no memory
                room |= Room(0, 0, context=info.max_source)
        return room._replace(steps=min(room.steps, max(info.max_steps, required.steps)))
