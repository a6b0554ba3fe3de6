"""Each op on a row that lies past element 2³², where a 32-bit offset would have wrapped.

No GPU holds such tensors. The emulator maps them without memory, and runs only the last blocks.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from gradgate.gpu.graph.program import Program
from gradgate.gpu.launches import KernelLaunch
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.runtimes.emulated import EmulatedRuntime
from gradgate.gpu.runtimes.fenced import has_address_space, sparse_memory
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import Precision
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import compare_all
from gradgate.parity.gate.variants import Case, Forced
from gradgate.parity.report.results import CaseResult
from gradgate.parity.spec.examples import ExampleProgram
from gradgate.parity.spec.subject import Far, Maker, OpSubject

MOST_BLOCKS = 16  # that run, along an axis which does not grow with the batch
MOST_PER_BLOCK = 1 << 22  # elements. A launch with more sums over all rows, and is left out.
ADDRESS_SPACE = 1 << 43


@dataclass(frozen=True)
class OffsetsCase:
    """The last row of a huge batch must get what that row gets alone."""

    name: str
    subject: OpSubject
    far: Far
    precision: Precision

    def obstacle(self, runtime: Runtime, precision: Precision) -> str:
        if not isinstance(runtime, EmulatedRuntime):
            return "has tensors that no GPU holds; use --backend emulated"
        if not has_address_space(ADDRESS_SPACE):
            return f"needs {ADDRESS_SPACE >> 40} TiB of address space"
        return "" if precision == self.precision else f"runs only in {self.precision} precision"

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        assert isinstance(runtime, EmulatedRuntime)
        alone, whole = (self._program(runtime, precision, B) for B in (1, self.far.B))
        few, many = _launches(alone.p), _launches(whole.p)
        for key, launch in many.items():
            if _elements_per_block(launch) <= MOST_PER_BLOCK:
                small = few.get(key)
                grids = zip(launch.grid, small.grid if small else (1, 1), strict=True)
                x, y = (MOST_BLOCKS if own == other else other + 1 for own, other in grids)
                for each in filter(None, (small, launch)):
                    runtime.run_last_blocks(each, (x, y))
        expected = {name: runtime.download(x).astype(float) for name, x in alone.written().items()}
        expected = {name: array for name, array in expected.items() if array.any()}
        tensors = whole.written()
        got = {name: _tail(runtime, tensors[name], like) for name, like in expected.items()}
        checks = compare_all(got, expected, bounds.REGROUPED)
        return CaseResult(self.name, precision, {kinds.OFFSETS: checks})

    def _program(self, runtime: Runtime, precision: Precision, B: int) -> ExampleProgram:
        program = ExampleProgram(p := Program(runtime, precision), B, self.far.T)
        for x in self.subject.far_examples(Maker(B, self.far.T), self.far.C):
            self.subject.record(p, program.uploads(x), x)
        program.fill(lambda tensor: sparse_memory(tensor.nbytes))
        for tensor, _ in chain.from_iterable(launch.accesses() for launch in p.launches):
            tensor.buffer.memory = tensor.buffer.memory or sparse_memory(tensor.buffer.nbytes)
        runtime.load(p.variants)
        return program


def offsets_cases(subjects: Mapping[str, OpSubject]) -> Iterator[Case]:
    """A case for each subject's portable kernels, and one for its kernels on Hopper."""
    for name, subject in subjects.items():
        if (far := subject.far) and subject.hopper != "only":
            case = OffsetsCase(f"offsets-{name}", subject, far, "fast" if subject.fp8 else "strict")
            yield Forced(case, False, far.processors)
        if far and subject.hopper != "never":
            case = OffsetsCase(
                f"hopper-offsets-{name.removeprefix('hopper-')}", subject, far, "fast"
            )
            yield Forced(case, True, far.processors)


def _launches(p: Program) -> dict[tuple[int, str, int], KernelLaunch]:
    """The kernels' launches by call, by name, and by how many of that name the call had before."""
    return {
        (index, launch.name, [x.name for x in call.launches[:i]].count(launch.name)): launch
        for index, call in enumerate(p.calls)
        for i, launch in enumerate(call.launches)
        if isinstance(launch, KernelLaunch)
    }


def _elements_per_block(launch: KernelLaunch) -> float:
    return max(x.size for x, _ in launch.accesses()) / (launch.grid[0] * launch.grid[1])


def _tail(runtime: Runtime, tensor: Tensor, like: Array) -> Array:
    return runtime.download(tensor.reshape(-1)[-like.size :]).reshape(like.shape).astype(float)
