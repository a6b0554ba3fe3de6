"""Taking a recurrent model's rows a segment at a time, with the gradients of the whole.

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
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.layers import STATE, Shapes, TimeMix


def segment_starts(config: ModelConfig, T: int) -> range:
    """Where each segment starts. The step is the length of all but perhaps the last."""
    return range(0, T, min(config.segment or T, T))


def segments_of(config: ModelConfig, batch: Batch) -> list[Batch]:
    starts = segment_starts(config, batch.shape[1])
    return [batch.columns(start, start + starts.step) for start in starts]


def longest_job(config: ModelConfig, shape: tuple[int, int], goal: Goal) -> Job:
    """The largest job for a batch of this shape: itself, or a segment with one before it."""
    starts = segment_starts(config, shape[1])
    return Job((shape[0], starts.step), goal, place="later" if starts[1:] else "whole")


class Carrier:
    """Carries states and their gradients between the segments of a batch of B rows.

    Programs use four fixed buffers, and the host queues copies between them.
    """

    def __init__(self, runtime: Runtime, config: ModelConfig, B: int) -> None:
        shapes: Shapes = {}
        for layer in config.layer_specs:
            for norm, mixer, _ in layer.sublayers:
                assert norm
                shapes[norm.module] = (B, norm.width)
                if isinstance(mixer, TimeMix):
                    shapes[mixer.prefix + STATE] = (B, *mixer.state_shape)
        self._runtime, self._layout = runtime, Layout(shapes)
        self._before, self._after, self._dafter, self._dbefore = (self._new() for _ in range(4))
        self._kept: list[Tensor] = []

    def reserve(self, segments: int) -> None:
        self._kept += [self._new() for _ in range(segments - 1 - len(self._kept))]

    def at(self, place: Place) -> dict[str, CarriedState]:
        """The buffers of such a segment, by the name of the norm or the state."""
        flats = self._before, self._after, self._dafter, self._dbefore
        carried = {}
        for name in self._layout.shapes:
            before, after, dafter, dbefore = (self._layout.view(flat, name) for flat in flats)
            later = CarriedState(before, after, dafter, dbefore)
            carried[name] = later if place == "later" else CarriedState(None, after, dafter)
        return carried

    def walk(self, segments: int, goal: Goal) -> Iterator[tuple[int, Goal]]:
        """Yield each segment's index and goal in turn, once its states are in the buffers."""
        copy, last = self._runtime.copy, segments - 1
        forward_only = goal in ("logprobs", "loss")
        self.reserve(segments)
        for index in range(last):
            yield index, goal if forward_only else "states"
            copy(self._kept[index], self._after)
            copy(self._before, self._after)
        if forward_only:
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
