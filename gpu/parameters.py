"""The trainable weights, their gradients and moments: resident flat buffers with one layout."""

from functools import cached_property

import numpy as np

from gpu.layout import Layout, Runs
from gpu.ops.adamw import Optimised
from gpu.runtimes.base import Runtime
from gpu.tensor import BFLOAT16, FLOAT32, Tensor
from oracle.spec.arrays import Array, Weights
from oracle.spec.config import ModelConfig, Precision
from oracle.spec.nf4 import StoredWeights
from oracle.spec.parameters import trainable_table


class ParameterStore:
    """Tensors that share a segment share their optimiser group.

    Padding gets no gradient and so stays zero. Gradients and moments take memory only once they
    are needed.
    """

    def __init__(
        self, runtime: Runtime, config: ModelConfig, precision: Precision, runs: Runs = ()
    ) -> None:
        self.runtime, self.table = runtime, trainable_table(config)
        self.layout = Layout({name: p.shape for name, p in self.table.items()}, runs, config.head)
        self.view = self.layout.view
        self.master = self.layout.zeros(runtime, FLOAT32)
        self.rounded = self.layout.zeros(runtime, BFLOAT16) if precision == "fast" else None

    @property
    def real(self) -> Tensor:
        """The weights that matrix products read."""
        return self.rounded or self.master

    @cached_property
    def grad(self) -> Tensor:
        return self.layout.zeros(self.runtime, FLOAT32)

    @cached_property
    def optimised(self) -> Optimised:
        m, v = (self.layout.zeros(self.runtime, FLOAT32) for _ in range(2))
        return Optimised(self.master, m, v, self.rounded)

    @cached_property
    def groups(self) -> Tensor:
        groups = np.zeros((self.layout.segments, 2), np.float32)
        for name, parameter in self.table.items():
            groups[self.layout.segments_of(name)] = parameter.lr_scale, parameter.decays
        return self.runtime.tensor(groups, FLOAT32)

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
