"""A recorded sequence of ops, each with the launches it makes."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from gradgate.gpu.launches import Argument, KernelLaunch, Launch
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.sources import Variant
from gradgate.gpu.tensor import Buffer, DType, Tensor, real_dtype
from gradgate.oracle.spec.config import Precision, storage_of

P = ParamSpec("P")
R = TypeVar("R")

LAUNCHERS: dict[str, Callable[..., Any]] = {}  # every op that has been imported, by name


@dataclass(eq=False)
class Call:
    """One use of an op. `fresh` are the temporaries that no earlier call touched."""

    name: str
    phase: str
    arguments: dict[str, Any]
    layer: str = ""
    results: dict[str, Tensor | None] = field(default_factory=dict)
    codes: dict[Tensor, Tensor] = field(default_factory=dict)  # of results in FP8, to their scales
    launches: list[Launch] = field(default_factory=list)
    fresh: list[Buffer] = field(default_factory=list)

    @property
    def form(self) -> tuple[object, ...]:
        """A key that is equal for calls that run the same code on the same shapes."""
        return tuple(launch.form for launch in self.launches)

    def run(self, runtime: Runtime) -> None:
        for launch in self.launches:
            runtime.run(launch)


class Program:
    """A list of recorded ops. Nothing runs, and temporaries have no memory, until later."""

    def __init__(self, runtime: Runtime, precision: Precision) -> None:
        self.runtime = runtime
        self.precision = storage_of(precision)
        self.real = real_dtype(precision)
        self.phase = "forward"
        self.layer = ""  # the part of a model that is being recorded, for reports
        self.calls: list[Call] = []
        self.outputs: dict[str, Tensor] = {}  # temporaries that outlive the last call
        self.codes: dict[Tensor, tuple[Tensor, Tensor]] = {}  # the FP8 that ops wrote of a result
        self.awaited: list[Tensor] = []  # it runs in stages, each of which completes one of these
        self.is_chained = False  # its kernels are so short that each should start early

    @property
    def hopper(self) -> bool:
        """Whether ops may take Hopper's variants, which have only bfloat16."""
        return self.runtime.hopper and self.precision == "fast"

    @property
    def launches(self) -> list[Launch]:
        return [launch for call in self.calls for launch in call.launches]

    @property
    def variants(self) -> set[Variant]:
        return {launch.variant for launch in self.launches if isinstance(launch, KernelLaunch)}

    def empty(self, *shape: int, dtype: DType | None = None) -> Tensor:
        """A temporary, of type `real` by default."""
        return Tensor.unplaced(shape, self.real if dtype is None else dtype)

    def variant(self, file: str, **defines: int) -> Variant:
        return Variant(file, (("FAST", int(self.precision == "fast")), *sorted(defines.items())))

    def launch(
        self,
        variant: Variant,
        kernel: str,
        grid: int | tuple[int, int],
        block: int,
        shared_bytes: int = 0,
        /,
        **arguments: Argument,
    ) -> None:
        """Add a kernel to the op being recorded. Its arguments go by name."""
        grid = (grid, 1) if isinstance(grid, int) else grid
        self.add(KernelLaunch(variant, kernel, grid, block, shared_bytes, arguments))

    def add(self, launch: Launch) -> None:
        self.calls[-1].launches.append(launch)


def op(launcher: Callable[Concatenate[Program, P], R]) -> Callable[Concatenate[Program, P], R]:
    """Mark a launcher as an op: the unit that the gate replays against the oracle.

    It returns a tensor (which the gate calls `out`), a named tuple of tensors, or nothing.
    Ops do not call each other.
    """
    signature = inspect.signature(launcher)

    @functools.wraps(launcher)
    def record(program: Program, /, *args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(program, *args, **kwargs)
        bound.apply_defaults()
        arguments = dict(list(bound.arguments.items())[1:])
        call = Call(launcher.__name__, program.phase, arguments, program.layer)
        program.calls.append(call)
        result: Any = launcher(program, *args, **kwargs)
        if result is not None:
            call.results |= {"out": result} if isinstance(result, Tensor) else result._asdict()
        return result

    LAUNCHERS[launcher.__name__] = record
    return record


def flatten(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by name, with each named tuple replaced by its fields."""
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        flat |= value._asdict() if isinstance(value, tuple) else {name: value}  # type: ignore[attr-defined]
    return flat


def tensors_in(named: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: x for name, x in named.items() if isinstance(x, Tensor)}
