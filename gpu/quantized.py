"""Matrices that stay in 4 bits on the device."""

from collections.abc import Sequence

from gpu.layout import Layout
from gpu.ops.nf4 import Nested, nf4_decode, nf4_encode, nf4_nest, nf4_unnest
from gpu.program import Program
from gpu.runtimes.base import Runtime
from gpu.tensor import BFLOAT16, FLOAT32, UINT8, Tensor, ceil_div
from oracle.spec.arrays import Array
from oracle.spec.nf4 import BLOCK, NEST, NESTED_VALUES, NF4_VALUES, NestedScales, Nf4
from oracle.spec.parameters import Parameter


class QuantizedMatrices:
    """Each is filled once, by `upload` or by running its `encoding`."""

    def __init__(self, runtime: Runtime, parameters: Sequence[Parameter]) -> None:
        self._runtime = runtime
        layout = Layout({p.name: (ceil_div(p.size, BLOCK), BLOCK // 2) for p in parameters})
        flat = layout.zeros(runtime, UINT8)
        self._packed = {name: layout.view(flat, name) for name in layout.shapes}
        self._scales: dict[str, Tensor | Nested] = {}
        self._values = runtime.tensor(NF4_VALUES, FLOAT32)

    def upload(self, name: str, matrix: Nf4) -> None:
        runtime, scales = self._runtime, matrix.scales
        runtime.upload(self._packed[name].reshape(-1)[: matrix.packed.size], matrix.packed)
        if isinstance(scales, NestedScales):
            floats = (
                runtime.tensor(x, FLOAT32) for x in (scales.absmax, [scales.offset], scales.values)
            )
            self._scales[name] = Nested(runtime.tensor(scales.codes, UINT8), *floats)
        else:
            self._scales[name] = runtime.tensor(scales, FLOAT32)

    def encoding(self, name: str, weight: Array, double: bool) -> Program:
        """In either precision the weight is quantised as it was stored, not rounded first."""
        runtime, packed = self._runtime, self._packed[name]
        p, blocks = (
            Program(runtime, "fast" if weight.dtype == BFLOAT16 else "strict"),
            packed.shape[0],
        )
        p.phase = "loading"
        padded, scales = runtime.zeros((blocks, BLOCK), p.real), runtime.zeros((blocks,), FLOAT32)
        runtime.upload(padded.reshape(-1)[: weight.size], weight.reshape(-1))
        nf4_encode(p, padded, self._values, packed, scales)
        self._scales[name] = scales
        if double:
            self._scales[name] = nested = Nested(
                codes=runtime.zeros((blocks,), UINT8),
                absmax=runtime.zeros((ceil_div(blocks, NEST),), FLOAT32),
                offset=runtime.zeros((1,), FLOAT32),
                values=runtime.tensor(NESTED_VALUES, FLOAT32),
            )
            nf4_nest(p, scales, nested)
        return p

    def decode(self, p: Program, name: str, out: Tensor) -> None:
        scales = self._scales[name]
        scales = nf4_unnest(p, scales) if isinstance(scales, Nested) else scales
        by_block = out if out.size % BLOCK else out.reshape(-1, BLOCK)  # which the gate can sample
        nf4_decode(p, self._packed[name], scales, self._values, by_block)
