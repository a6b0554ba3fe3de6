"""The trainable weights, their gradients and moments: resident flat buffers with one layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from gradgate.gpu.ops.adamw import Optimised
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import BFLOAT16, FLOAT32, Tensor
from gradgate.gpu.weights.layout import Layout, Runs
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.oracle.spec.parameters import Parameter, trainable_table


def segment_groups(layout: Layout, table: Mapping[str, Parameter]) -> Array:
    """(segments,2), as `adamw_update` takes them. Tensors that share a segment share a group."""
    groups = np.zeros((layout.segments, 2), np.float32)
    for name, parameter in table.items():
        rows = layout.segments_of(name)
        groups[rows, 0], groups[rows, 1] = parameter.lr_scale, parameter.decays
    return groups


class Store(ABC):
    """Matrix products read `real`, and all else the float32 `vectors`.

    Padding gets no gradient and so stays zero. Gradients and moments take memory only once they
    are needed.
    """

    real: Tensor
    vectors: Tensor

    def __init__(self, runtime: Runtime, table: Mapping[str, Parameter], layout: Layout) -> None:
        self.runtime, self.table, self.layout, self.view = runtime, table, layout, layout.view

    @cached_property
    def grad(self) -> Tensor:
        return self.layout.zeros(self.runtime, FLOAT32)

    @property
    @abstractmethod
    def optimised(self) -> Optimised: ...

    @property
    @abstractmethod
    def groups(self) -> Tensor: ...


class ParameterStore(Store):
    """All of them, on one device."""

    def __init__(
        self, runtime: Runtime, config: ModelConfig, precision: Precision, runs: Runs = ()
    ) -> None:
        table = trainable_table(config)
        layout = Layout({name: p.shape for name, p in table.items()}, runs, config.head)
        super().__init__(runtime, table, layout)
        self.master = self.vectors = layout.zeros(runtime, FLOAT32)
        self.rounded = layout.zeros(runtime, BFLOAT16) if precision == "fast" else None
        self.real = self.rounded or self.master

    @cached_property
    def optimised(self) -> Optimised:
        m, v = (self.layout.zeros(self.runtime, FLOAT32) for _ in range(2))
        return Optimised(self.master, m, v, self.rounded)

    @cached_property
    def groups(self) -> Tensor:
        return self.runtime.tensor(segment_groups(self.layout, self.table), FLOAT32)

    def read(self, flat: Tensor) -> dict[str, Array]:
        return {name: self.runtime.download(self.view(flat, name)) for name in self.table}

    def write(self, flat: Tensor, tensors: Weights) -> None:
        for name in self.table:
            self.runtime.upload(self.view(flat, name), tensors[name])

    def write_weights(self, weights: StoredWeights) -> None:
        for name in self.table:
            weight = np.asarray(weights[name])
            if weight.dtype.itemsize > 4:  # the bfloat16 copy is rounded from the master
                weight = weight.astype(np.float32)
            for flat in filter(None, (self.master, self.rounded)):
                self.runtime.upload(self.view(flat, name), weight)
