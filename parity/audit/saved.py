"""A call that failed an audit, as plain data from which it can be made again.

It has the call's real shapes, so it takes the same kernels and grids. Of a sampled tensor it has
the sample, and the rest is zero: the sampled results depend on nothing else.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_type_hints

import msgspec
import numpy as np

from gradgate.gpu.graph.program import LAUNCHERS, Call, Program, flatten, tensors_in
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import INT32, Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import Precision
from gradgate.parity.compare.sampling import Sample
from gradgate.parity.gate.snapshot import Snapshot
from gradgate.parity.ops import REFERENCES

FEW_ELEMENTS = 64  # such as settings and counters


@dataclass(frozen=True)
class SavedCall:
    """An op's flattened arguments and its results. Tensors are numbers in the case's list."""

    op: str
    settings: dict[str, Any]
    tensors: dict[str, int]
    results: dict[str, int]
    phase: str = "forward"


class Content(NamedTuple):
    """Some entries of a tensor: the `values` at these `indices` of each axis."""

    tensor: int
    indices: list[Array]
    values: Array


@dataclass(frozen=True)
class SavedCase:
    """The last of the `calls` failed. An earlier one produces an input that has no reference.

    `tensors` are shapes and dtypes. Where `contents` overlap, the later one counts.
    """

    summary: str
    precision: Precision
    hopper: bool
    processors: int
    calls: list[SavedCall]
    tensors: list[tuple[tuple[int, ...], str]]
    contents: list[Content]
    sample: Sample | None = None

    def __str__(self) -> str:
        return f"an audit in {self.precision} found this. {self.summary}"

    def with_sample(self, snapshot: Snapshot, summary: str) -> "SavedCase":
        sample, contents = snapshot.sample, []
        for name, number in self.calls[-1].tensors.items():
            if name in snapshot.inputs:
                indices = sample.indices(self.tensors[number][0], snapshot.labels[name])
                contents.append(Content(number, indices, snapshot.inputs[name]))
        return replace(self, summary=summary, contents=contents + self.contents, sample=sample)

    def program(self, runtime: Runtime) -> Program:
        """Uploads the contents and records the calls."""
        p, made = Program(runtime, self.precision), dict[int, Tensor]()
        for call in self.calls:
            made |= {n: self._upload(runtime, n) for n in call.tensors.values() if n not in made}
            given = call.settings | {name: made[n] for name, n in call.tensors.items()}
            launcher, p.phase = LAUNCHERS[call.op], call.phase
            _, *hints = (x for x in get_type_hints(launcher).items() if x[0] != "return")
            stored = ((name, hint) for name, hint in hints if name in given or _fields(hint))
            launcher(p, **{name: _argument(name, hint, given) for name, hint in stored})
            results = p.calls[-1].results
            made |= {n: x for name, n in call.results.items() if (x := results[name])}
        return p

    def _upload(self, runtime: Runtime, number: int) -> Tensor:
        array = np.zeros(*self.tensors[number])
        for content in self.contents:
            if content.tensor == number:
                array[np.ix_(*content.indices)] = content.values
        return runtime.tensor(array, array.dtype)


class Recorder:
    """Notes what the cases of one program's calls need besides their snapshots."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._makers = {
            x: call
            for call in program.calls
            for name in REFERENCES[call.name].internal
            if (x := call.results.get(name))
        }
        self._whole: dict[Call, dict[str, Array]] = {}

    def note(self, call: Call) -> SavedCase:
        """The case of a call that is about to run, without a sample. It holds no device memory."""
        p, arguments = self._program, tensors_in(flatten(call.arguments))
        # Indices must be valid in every row.
        self._whole[call] = whole = {
            name: p.runtime.download(x)
            for name, x in arguments.items()
            if (x.dtype == INT32 or x.size <= FEW_ELEMENTS) and x not in self._makers
        }
        numbers: dict[Tensor, int] = {}
        calls = [_saved(call, arguments, numbers)]
        if maker := next((self._makers[x] for x in arguments.values() if x in self._makers), None):
            # It gets the op's own inputs, which may be recomputed, but a counter as it found it.
            own = {n: arguments.get(n, x) for n, x in tensors_in(flatten(maker.arguments)).items()}
            calls.insert(0, _saved(maker, own, numbers))
            arguments, whole = arguments | own, whole | self._whole.get(maker, {})
        tensors = [(x.shape, x.dtype.name) for x in numbers]
        contents = [
            Content(numbers[arguments[name]], [*map(np.arange, x.shape)], x)
            for name, x in whole.items()
        ]
        return SavedCase("", p.precision, p.hopper, p.runtime.processors, calls, tensors, contents)


def _saved(call: Call, arguments: Mapping[str, Tensor], numbers: dict[Tensor, int]) -> SavedCall:
    tensors, results = (
        {name: numbers.setdefault(x, len(numbers)) for name, x in named.items()}
        for named in (arguments, tensors_in(call.results))
    )
    settings = {name: x for name, x in flatten(call.arguments).items() if name not in tensors}
    return SavedCall(call.name, settings, tensors, results, call.phase)


def _fields(hint: Any) -> tuple[str, ...]:
    return getattr(hint, "_fields", ())


def _argument(name: str, hint: Any, given: Mapping[str, Any]) -> Any:
    """A launcher's argument from the flattened ones, which may have been through JSON.

    A case that is older than an argument or a field lacks it, and gets its default.
    """
    if fields := _fields(hint):
        return hint(**{field: given[field] for field in fields if field in given})
    return msgspec.convert(given[name], hint) if isinstance(given[name], dict) else given[name]
