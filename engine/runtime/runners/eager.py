"""Running each step from Python."""

from engine.search.beam import BeamSearch
from engine.search.state import Ages


class StepwiseRunner:
    """A base for the `StepRunner`s that launch one step at a time, and poll at a fixed interval."""

    def __init__(self, search: BeamSearch, steps_per_poll: int) -> None:
        self.search = search
        self._steps_per_poll = steps_per_poll

    def run_step(self, slot_count: int, ages: Ages) -> None:
        raise NotImplementedError

    def run_steps(self, slot_count: int, ages: Ages, max_step_count: int) -> int:
        for step in range(max_step_count):
            self.run_step(slot_count, Ages(ages.youngest + step, ages.oldest + step))
        return max_step_count

    def get_steps_per_poll(self, slot_count: int) -> int:
        return self._steps_per_poll

    def should_compact(self, running_count: int, slot_count: int) -> bool:
        return running_count < slot_count

    def on_slots_changed(self) -> None:
        pass


class EagerRunner(StepwiseRunner):
    def run_step(self, slot_count: int, ages: Ages) -> None:
        self.search.step(slot_count, ages)
