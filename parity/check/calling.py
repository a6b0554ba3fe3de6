"""Runs a kernel forward and backward on one problem, and catches whatever it does wrong."""

import sysconfig
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gradgate.gpu.tensor import BFLOAT16
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.dtypes import Dtype, is_half
from gradgate.parity.check.frameworks import ContractError, Framework, Kernel, describe
from gradgate.parity.check.op import Problem

POISONED_COPIES = 2


@dataclass
class Results:
    """The tensors that a kernel returned, and in `faults` why a tensor or a pass is missing."""

    tensors: dict[str, Array] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)


def call(fn: Kernel, framework: Framework, problem: Problem, dtype: Dtype) -> Results:
    """Run both passes on copies of the inputs, which the kernel may overwrite."""
    results, phase = Results(), "forward"
    stored = {name: x.astype(_stored_as(name, dtype)) for name, x in problem.inputs.items()}

    def collect(names: list[str], returned: list[Any]) -> None:
        for name, result in zip(names, returned, strict=True):
            if not hasattr(result, "shape"):
                results.faults[name] = f"expected an array, got {describe(result)}"
            elif (x := framework.download(result)).dtype.kind == "f" or x.dtype == BFLOAT16:
                results.tensors[name] = x
            else:
                results.faults[name] = f"expected floating-point numbers, got {x.dtype}"

    def poison() -> None:
        """Leave NaN in freed blocks of the results' sizes, which an allocator hands out first."""
        like = [*stored.values(), *(dy.astype(dtype) for dy in problem.upstream.values())]
        blocks = [framework.upload(np.full_like(x, np.nan)) for x in like * POISONED_COPIES]
        blocks.clear()

    try:
        with framework.active(dtype):
            inputs = [framework.upload(x) for x in stored.values()]
            fixed = [
                x if isinstance(x, int) else framework.upload(x) for x in problem.fixed.values()
            ]
            poison()
            output, backward = framework.forward(fn, inputs, fixed)
            collect(list(problem.upstream), _unpack(output, list(problem.upstream)))
            if results.faults:
                return results
            for name, dy in problem.upstream.items():
                if (shape := results.tensors[name].shape) != dy.shape:
                    raise ContractError(f"{name} has shape {list(shape)}, not {list(dy.shape)}")

            phase = "backward"
            upstream = tuple(
                framework.upload(dy.astype(results.tensors[name].dtype))
                for name, dy in problem.upstream.items()
            )
            poison()
            grads = backward(upstream if len(upstream) > 1 else upstream[0])
            collect(problem.gradients, _unpack(grads, problem.gradients, spare=len(fixed)))
    except ContractError as error:
        results.faults[phase] = str(error)
    except (Exception, SystemExit) as error:
        results.faults[phase] = f"raised {describe_error(error)}"
    return results


def describe_error(error: BaseException) -> str:
    """Return an error's type and message, and the innermost line that is not a library's."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    ours = str(Path(__file__).parent), sysconfig.get_path("stdlib"), "<"
    own = [f for f in frames if not (f.filename.startswith(ours) or "-packages" in f.filename)]
    where = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{where}: {error}".removesuffix(": ").rstrip()


def _stored_as(name: str, dtype: Dtype) -> Dtype:
    """Return an input's dtype. As in the gate, a state is never narrower than float32."""
    return np.dtype(np.float32) if name == "state" and is_half(dtype) else dtype


def _unpack(returned: Any, names: list[str], spare: int = 0) -> list[Any]:
    """Return a result for each name. Up to `spare` Nones may follow, for the fixed arguments."""
    given = list(returned) if isinstance(returned, tuple | list) else [returned]
    extra = given[len(names) :]
    if len(given) < len(names) or len(extra) > spare or any(x is not None for x in extra):
        raise ContractError(f"expected {', '.join(names)}, got {describe(returned)}")
    return given[: len(names)]
