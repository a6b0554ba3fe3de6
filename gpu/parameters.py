"""The resident weights, gradients and moments: flat buffers with one layout."""

import itertools
from functools import cached_property

import numpy as np

from gpu.ops.adamw import SEGMENT, Optimised
from gpu.runtimes.base import Runtime
from gpu.tensor import BFLOAT16, FLOAT32, DType, Tensor, ceil_div
from oracle.spec.arrays import Array, Weights
from oracle.spec.config import Precision
from oracle.spec.parameters import Parameter


class ParameterStore:
    """Parameters lie in the table's order, so neighbours can be used as one tensor.

    Each is padded with zeros to whole segments, and the head to a multiple of SEGMENT rows, which
    keeps every row of logits aligned. Padding gets no gradient and so stays zero.
    Gradients and moments take memory only once they are needed.
    """

    def __init__(self, runtime: Runtime, table: dict[str, Parameter], precision: Precision) -> None:
        self.runtime, self.table = runtime, table
        self._spans: dict[str, slice] = {}
        self._segments = 0
        for name, parameter in table.items():
            size = parameter.size
            if name.endswith("head.weight"):
                size = ceil_div(parameter.shape[0], SEGMENT) * SEGMENT * parameter.shape[1]
            self._spans[name] = slice(self._segments, self._segments + ceil_div(size, SEGMENT))
            self._segments = self._spans[name].stop
        self.master = self._flat(FLOAT32)
        self.rounded = self._flat(BFLOAT16) if precision == "fast" else None

    @property
    def real(self) -> Tensor:
        """The weights that matrix products read."""
        return self.rounded or self.master

    @cached_property
    def grad(self) -> Tensor:
        return self._flat(FLOAT32)

    @cached_property
    def optimised(self) -> Optimised:
        return Optimised(self.master, self._flat(FLOAT32), self._flat(FLOAT32), self.rounded)

    @cached_property
    def groups(self) -> Tensor:
        groups = np.empty((self._segments, 2), np.float32)
        for name, parameter in self.table.items():
            groups[self._spans[name]] = parameter.lr_scale, parameter.decays
        return self.runtime.tensor(groups, FLOAT32)

    def view(self, flat: Tensor, name: str) -> Tensor:
        """One parameter's part of a flat buffer, in its checkpoint shape."""
        parameter = self.table[name]
        return flat[self._spans[name]].reshape(-1)[: parameter.size].reshape(*parameter.shape)

    def joined(self, flat: Tensor, names: list[str], columns: int) -> Tensor:
        """Neighbouring parameters, with their padding, as one matrix."""
        spans = [self._spans[name] for name in names]
        if any(span.stop != following.start for span, following in itertools.pairwise(spans)):
            raise ValueError(f"{names} are not neighbours.")
        return flat[spans[0].start : spans[-1].stop].reshape(-1, columns)

    def read(self, flat: Tensor) -> dict[str, Array]:
        return {name: self.runtime.download(self.view(flat, name)) for name in self.table}

    def write(self, flat: Tensor, tensors: Weights) -> None:
        for name in self.table:
            self.runtime.upload(self.view(flat, name), tensors[name])

    def write_weights(self, weights: Weights) -> None:
        for name in self.table:
            master = np.asarray(weights[name], np.float32)
            for flat in filter(None, (self.master, self.rounded)):
                self.runtime.upload(self.view(flat, name), master)

    def _flat(self, dtype: DType) -> Tensor:
        return self.runtime.zeros((self._segments, SEGMENT), dtype)
