"""On a GPU, a small admission's encoder or prefill is a CUDA graph. Launching its kernels would take longer."""

import bisect
import copy
from functools import partial

import torch
from torch import Tensor

from engine.kernels.graphs import CudaGraphCache, CudaGraphCapturer
from engine.models.attention import Encode, Sequences

TOKEN_BUCKETS = (32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)
_MAX_SEQUENCE_COUNT = 128  # in a graph, including the sequence of padding


class CapturedEncoder:
    """Pads the packed tokens to a bucket with one more sequence, whose keys and values go to the spare block 0."""

    def __init__(self, encode: Encode, capturer: CudaGraphCapturer, max_token_count: int, device: torch.device) -> None:
        self._encode = encode
        self._graphs = CudaGraphCache(capturer)
        self._buckets = TOKEN_BUCKETS[: bisect.bisect_left(TOKEN_BUCKETS, max_token_count) + 1]
        capacity = self._buckets[-1]
        self._inputs = Sequences([[0] * capacity], device)
        self._inputs.positions.zero_()
        self._inputs.ends = torch.full((_MAX_SEQUENCE_COUNT,), capacity, dtype=torch.long, device=device)
        self._block_ids = torch.zeros(capacity, dtype=torch.int32, device=device)
        self._graphs.warm_up(self._buckets, partial(self._encode_bucket, []))

    def __call__(self, sources: Sequences, block_ids: Tensor) -> None:
        token_count, sequence_count = len(block_ids), len(sources.sizes)
        if token_count > self._buckets[-1] or sequence_count >= _MAX_SEQUENCE_COUNT or not self._graphs.is_enabled:
            self._encode(sources, block_ids)
            return
        inputs = self._inputs
        torch._foreach_copy_(
            [inputs.tokens[:token_count], inputs.positions[:token_count], inputs.ends[:sequence_count]],
            [sources.tokens, sources.positions, sources.ends],
        )
        self._block_ids[:token_count] = block_ids
        bucket = self._buckets[bisect.bisect_left(self._buckets, token_count)]
        self._graphs.run(bucket, partial(self._encode_bucket, sources.sizes))

    def _encode_bucket(self, lengths: list[int], bucket: int) -> None:
        """Encode the first `bucket` tokens, and then reset the buffers to padding. A graph ignores `lengths`."""
        padded = copy.copy(self._inputs)
        padded.sizes = [*lengths, bucket - sum(lengths)]
        padded.tokens = padded.tokens[:bucket]
        padded.positions = padded.positions[:bucket]
        padded.ends = padded.ends.clamp(max=bucket)
        self._encode(padded, self._block_ids[:bucket])
        self._inputs.ends.fill_(self._buckets[-1])
        self._block_ids.zero_()
