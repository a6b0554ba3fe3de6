"""Runs a kernel forward and backward on one problem, and catches whatever it does wrong."""

import sysconfig
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gradgate.gpu.tensor import BFLOAT16
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.dtypes import Dtype, is_half
from gradgate.parity.check.frameworks import ContractError, Framework, Kernel, describe
from gradgate.parity.check.layouts import lay_out
from gradgate.parity.check.op import Problem, is_real
from gradgate.parity.check.outcome import failure
from gradgate.parity.compare.metric import Check

PASSES = FORWARD, BACKWARD = "forward", "backward"
RAISED, CRASHED, HUNG = "raised", "crashed", "did not return"  # how a broken pass is described


@dataclass
class Results:
    """The tensors that a kernel returned, and in `faults` why a tensor or a pass is missing.

    `changed` has each argument or upstream gradient that it wrote to, before and after.
    """

    tensors: dict[str, Array] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    changed: dict[str, tuple[Array, Array]] = field(default_factory=dict)

    @property
    def failures(self) -> list[Check]:
        return [failure(name, why) for name, why in self.faults.items()]


@dataclass(frozen=True)
class Caller:
    """A kernel, and how to call it. `announce` hears when a pass begins, and "" at the end."""

    fn: Kernel
    framework: Framework
    dtype: Dtype
    forward_only: bool = False
    announce: Callable[[str], object] = lambda phase: None

    def __call__(self, problem: Problem, layout: str = "", fill: float | None = None) -> Results:
        """Run the passes on copies of the inputs. With a `fill`, new memory holds that."""
        results, phase = Results(), FORWARD
        framework, given = self.framework, dict[str, tuple[Array, Any]]()

        def give(name: str, x: Array, dtype: Dtype) -> Any:
            x = x.astype(dtype, copy=False) if is_real(x) else x
            given[name] = x, lay_out(x, layout, framework)
            return given[name][1]

        try:
            self.announce(phase)
            with framework.active(self.dtype):
                arguments = [
                    x if isinstance(x, int) else give(name, x, self._stored_as(name, problem))
                    for name, x in problem.arguments.items()
                ]
                varied = [i for i, name in enumerate(problem.arguments) if name in problem.inputs]
                with self._filled(fill, problem):
                    if self.forward_only:
                        output = framework.infer(self.fn, arguments)
                    else:
                        output, backward = framework.forward(self.fn, arguments, varied)
                self._collect(results, list(problem.upstream), output)
                _check_shapes(results, problem)

                if not (results.faults or self.forward_only):
                    self.announce(phase := BACKWARD)
                    upstream = tuple(
                        give(f"d{name}", dy, results.tensors[name].dtype)
                        for name, dy in problem.upstream.items()
                    )
                    with self._filled(fill, problem):
                        grads = backward(upstream if len(upstream) > 1 else upstream[0])
                    self._collect(results, problem.gradients, grads, spare=len(problem.fixed))

                for name, (before, x) in given.items() if framework.mutable else ():
                    if (after := framework.download(x)).tobytes() != before.tobytes():
                        results.changed[name] = before, after
        except ContractError as error:
            results.faults[phase] = str(error)
        except (Exception, SystemExit) as error:
            results.faults[phase] = f"{RAISED} {describe_error(error)}"
        self.announce("")
        return results

    def _stored_as(self, name: str, problem: Problem) -> Dtype:
        return np.dtype(np.float32) if name in problem.wide and is_half(self.dtype) else self.dtype

    def _filled(self, fill: float | None, problem: Problem) -> AbstractContextManager[None]:
        like = problem.inputs | problem.upstream
        results = [(x.shape, self._stored_as(name, problem)) for name, x in like.items()]
        return nullcontext() if fill is None else self.framework.uninitialised(fill, results)

    def _collect(self, results: Results, names: list[str], returned: Any, spare: int = 0) -> None:
        for name, result in zip(names, _unpack(returned, names, spare), strict=True):
            if not hasattr(result, "shape"):
                results.faults[name] = f"expected an array, got {describe(result)}"
            elif (x := self.framework.download(result)).dtype.kind == "f" or x.dtype == BFLOAT16:
                results.tensors[name] = x
            else:
                results.faults[name] = f"expected floating-point numbers, got {x.dtype}"


def describe_error(error: BaseException) -> str:
    """Return an error's type and message, and the innermost line that is not a library's."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    ours = str(Path(__file__).parent), sysconfig.get_path("stdlib"), "<"
    own = [f for f in frames if not (f.filename.startswith(ours) or "-packages" in f.filename)]
    where = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{where}: {error}".removesuffix(": ").rstrip()


def _check_shapes(results: Results, problem: Problem) -> None:
    for name, y in results.tensors.items():
        if y.shape != (shape := problem.upstream[name].shape):
            raise ContractError(f"{name} has shape {list(y.shape)}, not {list(shape)}")


def _unpack(returned: Any, names: list[str], spare: int) -> list[Any]:
    """Return a result for each name. Up to `spare` Nones may stand for the fixed arguments."""
    given = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(names) < len(given) <= len(names) + spare:
        arrays = [x for x in given if x is not None]
        given = arrays + [None] * (len(names) - len(arrays))
    if len(given) != len(names):
        raise ContractError(f"expected {', '.join(names)}, got {describe(returned)}")
    return given
