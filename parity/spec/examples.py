"""An op's examples as a program of any size, with almost nothing on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradgate.gpu.graph.program import Program, flatten, tensors_in
from gradgate.gpu.tensor import INT32, DType, Memory, Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.spec.subject import Inputs, LastRow, Uploads


class ExampleProgram:
    """A program on B rows of T tokens. The last row is the same for any B; the others are zero.

    Inputs that grow with B have no memory until `fill`.
    """

    def __init__(self, p: Program, B: int, T: int) -> None:
        self.p, self._B = p, B
        self._positions = np.arange(T)[None].view(LastRow)
        self._tensors: dict[tuple[int, DType], tuple[Tensor, Array]] = {}

    def uploads(self, x: Inputs) -> Uploads:
        return _LazyUploads(self, {"positions": self._positions, **x})

    def tensor(self, array: Array, dtype: DType) -> Tensor:
        """The same tensor each time for the same array."""
        key = id(array), dtype
        if key not in self._tensors:
            if isinstance(array, LastRow):
                tensor = self.p.empty(self._B * len(array), *array.shape[1:], dtype=dtype)
            else:
                tensor = self.p.runtime.tensor(array, dtype)
            self._tensors[key] = tensor, array
        return self._tensors[key][0]

    def fill(self, zeros: Callable[[Tensor], Memory | None]) -> None:
        """Gives each growing input such memory, and uploads its last row."""
        for tensor, array in self._tensors.values():
            if isinstance(array, LastRow):
                tensor.buffer.memory = zeros(tensor)
                self.p.runtime.upload(tensor[-len(array) :], np.asarray(array))

    def written(self) -> dict[str, Tensor]:
        """The results and arguments that the ops write, by "call: op.name"."""
        targets = {x for launch in self.p.launches for x, writes in launch.accesses() if writes}
        return {
            f"{index}: {call.name}.{name}": x[-1]
            if x in call.codes.values()
            else x  # a block's scales
            for index, call in enumerate(self.p.calls)
            for name, x in tensors_in(flatten(call.arguments) | call.results).items()
            if x in targets
        }


class _LazyUploads(Uploads):
    def __init__(self, program: ExampleProgram, inputs: Inputs) -> None:
        super().__init__(program.p, inputs)
        self._program = program

    def indices(self, name: str, limit: int = 0, least: int = 0) -> Tensor:
        return self._program.tensor(self._inputs[name], INT32)

    def positions(self) -> Tensor:
        return self.indices("positions")

    def _upload(self, name: str, dtype: DType) -> Any:
        return self._program.tensor(self._inputs[name], dtype) if name in self._inputs else None
