"""Taking RWKV-7's rows a segment at a time, with the gradients of the whole.

A first pass goes forward and keeps only what each segment hands to the next: WKV's states and
each shift's last token. Then the segments are trained last to first, and hand back gradients.
"""

from collections.abc import Iterator

from gradgate.gpu.jobs import Goal, Job, Place
from gradgate.gpu.ops.carried_state import CarriedState
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.gpu.weights.layout import Layout
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import HEAD_SIZE, ModelConfig, RwkvConfig
from gradgate.oracle.spec.parameters import STATE


def segment_starts(config: ModelConfig, T: int) -> range:
    """Its step is the length of all segments but perhaps the last."""
    return range(0, T, min((isinstance(config, RwkvConfig) and config.segment) or T, T))


def segments_of(config: ModelConfig, batch: Batch) -> list[Batch]:
    """Positions go on counting, so those of a segment need not start at 0."""
    starts = segment_starts(config, batch.shape[1])
    arrays = batch.input_ids, batch.targets, batch.positions
    return [Batch(*(x[:, start : start + starts.step] for x in arrays)) for start in starts]


def longest_job(config: ModelConfig, shape: tuple[int, int], goal: Goal) -> Job:
    """For a batch of this shape: itself, or a segment that has one before it."""
    starts = segment_starts(config, shape[1])
    return Job((shape[0], starts.step), goal, place="later" if starts[1:] else "whole")


class Seams:
    """For batches of B rows. Programs know four buffers, and the host moves data between them."""

    def __init__(self, runtime: Runtime, config: RwkvConfig, B: int) -> None:
        C, state = config.width, (config.heads, HEAD_SIZE, HEAD_SIZE)
        entries = {"ln1": (C,), STATE: state, "ln2": (C,)}
        self._runtime = runtime
        self._layout = Layout(
            {b.prefix + name: (B, *x) for b in config.blocks for name, x in entries.items()}
        )
        self._before, self._after, self._dafter, self._dbefore = (self._new() for _ in range(4))
        self._kept: list[Tensor] = []

    def reserve(self, segments: int) -> None:
        self._kept += [self._new() for _ in range(segments - 1 - len(self._kept))]

    def at(self, place: Place) -> dict[str, CarriedState]:
        """By the name of the norm or the state."""
        flats = self._before, self._after, self._dafter, self._dbefore
        seams = {}
        for name in self._layout.shapes:
            before, after, dafter, dbefore = (self._layout.view(flat, name) for flat in flats)
            later = CarriedState(before, after, dafter, dbefore)
            seams[name] = later if place == "later" else CarriedState(None, after, dafter)
        return seams

    def walk(self, segments: int, goal: Goal) -> Iterator[tuple[int, Goal]]:
        """Each segment to run next and what for, with its seams in place."""
        copy, last = self._runtime.copy, segments - 1
        self.reserve(segments)
        for index in range(last):
            yield index, "loss" if goal == "loss" else "seams"
            copy(self._kept[index], self._after)
            copy(self._before, self._after)
        if goal == "loss":
            yield last, goal
            return
        self._runtime.clear(self._dafter)
        for index in range(last, 0, -1):
            copy(self._before, self._kept[index - 1])
            yield index, "gradients"
            copy(self._dafter, self._dbefore)
        yield 0, goal

    def _new(self) -> Tensor:
        return self._layout.zeros(self._runtime, FLOAT32)
