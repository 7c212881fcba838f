"""faster-whisper's batched pipeline, from samples to text."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any


class FasterWhisperAdapter:
    """The pipeline uses one worker, so with more, each batch is split among them."""

    package, environment = "faster_whisper", "whisper"

    def __init__(self, directory: str, device: str, precision: str, worker_count: int, thread_count: int) -> None:
        import faster_whisper

        model = faster_whisper.WhisperModel(
            directory, device, compute_type=precision, cpu_threads=thread_count, num_workers=worker_count
        )
        self._pipeline = faster_whisper.BatchedInferencePipeline(model)
        forward, pool = self._pipeline.forward, ThreadPoolExecutor(worker_count)

        def forward_in_parallel(features: Any, tokenizer: Any, metadata: Any, options: Any) -> list[Any]:
            size = -(-len(features) // worker_count)
            shards = [slice(start, start + size) for start in range(0, len(features), size)]
            outputs = pool.map(lambda shard: forward(features[shard], tokenizer, metadata[shard], options), shards)
            return [window for output in outputs for window in output]

        self._pipeline.forward = forward_in_parallel

    def __call__(self, samples: Any, options: dict[str, Any]) -> list[str]:
        """The text of each segment."""
        segments, _ = self._pipeline.transcribe(samples, **options)
        return [segment.text for segment in segments]
