"""Where named tensors lie in one flat buffer."""

import itertools
import math
from collections.abc import Mapping, Sequence

from gradgate.gpu.ops.adamw import SEGMENT
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import DType, Tensor, ceil_div
from gradgate.oracle.spec.layers import Shape

# Tensors that must follow each other without a gap, so that they can be used as one.
Runs = Sequence[Sequence[str]]


class Layout:
    """Offsets in a flat buffer: in the given order, and aligned to SEGMENT except in `runs`.

    The `head` is padded with zeros to a multiple of SEGMENT rows, which keeps every row of logits
    aligned.
    """

    def __init__(self, shapes: Mapping[str, Shape], runs: Runs = (), head: str = "") -> None:
        self.shapes = shapes
        self._spans: dict[str, slice] = {}
        run_of = {name: [n for n in run if n in shapes] for run in runs for name in run}
        end = 0
        for first in shapes:
            if first in self._spans:
                continue
            for name in run_of.get(first, [first]):
                rows, *others = shapes[name]
                rows = ceil_div(rows, SEGMENT) * SEGMENT if name == head else rows
                self._spans[name] = slice(end, end + rows * math.prod(others))
                end = self._spans[name].stop
            end = ceil_div(end, SEGMENT) * SEGMENT
        self.used = end // SEGMENT
        self.segments = max(self.used, 1)  # nothing allocates zero bytes

    def zeros(self, runtime: Runtime, dtype: DType) -> Tensor:
        return runtime.zeros((self.segments, SEGMENT), dtype)

    def segments_of(self, name: str) -> slice:
        span = self._spans[name]
        return slice(span.start // SEGMENT, ceil_div(span.stop, SEGMENT))

    def elements_of(self, name: str) -> slice:
        """A tensor's range of elements, without the head's padding."""
        first = self._spans[name].start
        return slice(first, first + math.prod(self.shapes[name]))

    def view(self, flat: Tensor, name: str) -> Tensor:
        """One tensor's part of a buffer, in its own shape."""
        return flat.reshape(-1)[self.elements_of(name)].reshape(*self.shapes[name])

    def joined(self, flat: Tensor, names: Sequence[str]) -> Tensor:
        """Contiguous tensors as one, joined along the first axis. The head has its padding."""
        spans = [self._spans[name] for name in names]
        if any(span.stop != following.start for span, following in itertools.pairwise(spans)):
            raise ValueError(f"{names} are not neighbours.")
        whole = flat.reshape(-1)[spans[0].start : spans[-1].stop]
        return whole.reshape(-1, *self.shapes[names[0]][1:])
