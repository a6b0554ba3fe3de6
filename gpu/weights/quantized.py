"""Matrices that stay in 4 bits on the device."""

from collections.abc import Sequence

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.nf4 import Nested, nf4_decode, nf4_encode, nf4_nest, nf4_unnest
from gradgate.gpu.ops.nf4_matmul import Nf4Matrix
from gradgate.gpu.ops.pad import crop
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import BFLOAT16, FLOAT32, UINT8, Tensor, ceil_div
from gradgate.gpu.weights.layout import Layout, Runs
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.nf4 import BLOCK, NEST, NESTED_VALUES, NF4_VALUES, NestedScales, Nf4
from gradgate.oracle.spec.parameters import Parameter


class QuantizedMatrices:
    """A model's NF4 matrices. Each is filled once, by `upload` or by running its `encoding`."""

    def __init__(self, runtime: Runtime, parameters: Sequence[Parameter], runs: Runs = ()) -> None:
        self._runtime = runtime
        self._widths = {p.name: p.shape[-1] for p in parameters}
        shapes = {p.name: (ceil_div(p.size, BLOCK), BLOCK // 2) for p in parameters}
        self._layout = Layout(shapes, runs)
        self._flat = self._layout.zeros(runtime, UINT8)
        self._packed = {name: self._layout.view(self._flat, name) for name in shapes}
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
        """The program that quantises a weight as it was stored, never rounded to bfloat16."""
        runtime, packed = self._runtime, self._packed[name]
        blocks = packed.shape[0]
        p = Program(runtime, "fast" if weight.dtype == BFLOAT16 else "strict")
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

    def joined(self, p: Program, names: Sequence[str]) -> Nf4Matrix:
        """Contiguous matrices with rows of whole blocks, as one. Its scales are a temporary."""
        packed, width = self._layout.joined(self._flat, names), self._widths[names[0]]
        joined, first = p.empty(packed.shape[0], dtype=FLOAT32), 0
        for name in names:
            scales, own = self._scales[name], joined[first:][: self._packed[name].shape[0]]
            if isinstance(scales, Nested):
                nf4_unnest(p, scales, own)
            else:
                crop(p, scales.reshape(1, -1), own.reshape(1, -1), 0, 0, 1, accumulate=False)
            first += own.size
        by_row = packed.reshape(-1, width // 2), joined.reshape(-1, width // BLOCK)
        return Nf4Matrix(*by_row, self._values)
