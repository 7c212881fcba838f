"""Taking lines through the stages: all at once, or as a stream."""

from collections.abc import Iterable, Iterator

from engine.errors import WidebeamError
from engine.pipeline import inputs, paragraphs
from engine.pipeline.documents import Documents
from engine.pipeline.job_group import JobGroup
from engine.pipeline.lines import Progress
from engine.pipeline.stream_batcher import StreamBatcher
from engine.results import Line, Translation


def at_once(stage: Documents, lines: Iterable[str | Line], progress: Progress | None) -> list[list[Translation]]:
    """Per ranking, the result of each line."""
    with JobGroup(stage.pipeline.engine) as call:
        results = paragraphs.finish(stage, paragraphs.start(stage, inputs.checked(lines), 1, call), progress)
    if not any(result.hypotheses for result in results[0]):  # with nothing to lose, an error is the clearer answer
        for result in results[0]:
            if "failed" in result.flags:
                raise WidebeamError(result.error)
    return results


def streamed(stage: Documents, lines: Iterable[str | Line]) -> Iterator[Translation]:
    engine = stage.pipeline.engine
    with JobGroup(engine) as call, StreamBatcher(inputs.checked(lines), engine.stream_batch_size) as batcher:
        number = 1
        started: paragraphs.StartedParagraphs | None = None
        # Start a window before collecting the one before it, if it is there, so that no worker waits.
        while (window := batcher.get_batch(wait=started is None)) or started:
            following = failure = None
            try:
                following = paragraphs.start(stage, window, number, call) if window else None
            except WidebeamError as error:
                failure = error
            if started:
                yield from paragraphs.finish(stage, started)[0]
            if failure:
                raise failure
            started, number = following, number + len(window)
