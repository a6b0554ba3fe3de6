"""Frozen matrices that stay in FP8 on the device."""

from collections.abc import Mapping, Sequence

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.fp8 import Fp8Matrix, fp8_decode, fp8_quantize
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import BFLOAT16, Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.layers import Attention, GatedMlp, Linear
from gradgate.oracle.spec.parameters import Parameter

# A matrix that is wider than this many times its height, such as the delta rule's gates, stays in
# bfloat16: quantising its input would cost more than its matmul.
THINNEST = 16

Group = tuple[str, ...]


def takes_fp8(linears: Sequence[Linear]) -> bool:
    return linears[0].inputs <= THINNEST * sum(x.outputs for x in linears)


def fp8_groups(config: ModelConfig, frozen: Mapping[str, Parameter]) -> list[Group]:
    """The matrices to hold in FP8. Those of one matmul are quantised as one: tiles span them."""
    fused: list[Sequence[Linear]] = [x.inputs for x in config.mixers(Attention)]
    fused += [x.inputs for x in config.mixers(GatedMlp)]
    taken = {linear for linears in fused for linear in linears}
    return [
        tuple(x.weight for x in linears)
        for linears in (*fused, *([x] for x in config.linears if x not in taken))
        if takes_fp8(linears)
        and all(x.weight in frozen and not frozen[x.weight].quantized for x in linears)
    ]


class Fp8Matrices:
    """Groups of matrices, each stacked into one. Each is filled once, by running its `encoding`."""

    def __init__(
        self, runtime: Runtime, table: Mapping[str, Parameter], groups: Sequence[Group]
    ) -> None:
        self._runtime, self._table = runtime, table
        self.groups = {name: group for group in groups for name in group}
        self._matrices: dict[Group, Fp8Matrix] = {}

    def encoding(self, group: Group, weights: Sequence[Array]) -> Program:
        """The program that quantises the weights as they were stored, never rounded to bfloat16."""
        runtime, shape = self._runtime, self._shape(group)
        p = Program(runtime, "fast" if np.result_type(*weights) == BFLOAT16 else "strict")
        p.phase = "loading"
        stacked = runtime.zeros(shape, p.real)
        for name, weight in zip(group, weights, strict=True):
            runtime.upload(stacked[self._rows(name)], weight)
        held = Fp8Matrix(*(runtime.zeros(x.shape, x.dtype) for x in Fp8Matrix.empty(p, *shape)))
        self._matrices[group] = fp8_quantize(p, stacked, "tiles", into=held).matrix
        return p

    def matrix(self, names: Sequence[str]) -> Fp8Matrix | None:
        """These matrices, if they are one whole group."""
        return self._matrices.get(tuple(names))

    def width(self, name: str) -> int:
        return self._table[name].shape[1]

    def decoded(self, p: Program, names: Sequence[str]) -> Tensor:
        """Neighbours in one group, as a temporary of type `real`."""
        group = self.groups[names[0]]
        fp8_decode(p, self._matrices[group], whole := p.empty(*self._shape(group)))
        return whole[self._rows(names[0]).start : self._rows(names[-1]).stop]

    def _shape(self, group: Group) -> tuple[int, int]:
        return self._rows(group[-1]).stop, self.width(group[0])

    def _rows(self, name: str) -> slice:
        group = self.groups[name]
        top = sum(self._table[x].shape[0] for x in group[: group.index(name)])
        return slice(top, top + self._table[name].shape[0])
