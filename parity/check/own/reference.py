"""Runs the user's reference in float64 on the CPU, whether it is written for NumPy or PyTorch."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.check.calling import describe_error
from gradgate.parity.check.frameworks import describe, imported_by
from gradgate.parity.check.op import UndefinedError
from gradgate.parity.check.own.differences import KINK, magnitudes

NUMPY, TORCH = "NumPy", "PyTorch"

NUDGE = 2.0**-30  # of an input, to see whether the gradient jumps


@dataclass(frozen=True)
class Reference:
    """A forward function, and the library whose arrays it takes."""

    fn: Callable[..., Any]
    name: str
    library: str

    def __reduce__(self) -> tuple[Any, ...]:
        """A report that leaves its process no longer needs the function, which may not pickle."""
        return Reference, (None, self.name, self.library)

    def __call__(self, arguments: Mapping[str, Array]) -> list[Array]:
        torch = import_module("torch") if self.library == TORCH else None
        convert = torch.from_numpy if torch else np.asarray
        with torch.no_grad() if torch else nullcontext():
            outputs = self._outputs({name: convert(np.array(x)) for name, x in arguments.items()})
        return [np.array(y.detach().double().cpu().numpy() if torch else y, float) for y in outputs]

    def autograd(
        self, arguments: Mapping[str, Array], names: Sequence[str], upstream: Sequence[Array]
    ) -> list[Array]:
        """Return PyTorch's gradients for the named arguments."""
        torch = import_module("torch")
        with torch.inference_mode(False), torch.enable_grad():
            leaves = {name: torch.from_numpy(np.array(x)) for name, x in arguments.items()}
            varied = [leaves[name].requires_grad_() for name in names]
            outputs = self._outputs({name: x.clone() for name, x in leaves.items()})
            pairs = zip(outputs, upstream, strict=True)
            total = sum((y.cpu() * torch.from_numpy(np.array(dy))).sum() for y, dy in pairs)
            try:
                grads = torch.autograd.grad(total, varied, materialize_grads=True)
            except RuntimeError as error:
                cause = describe_error(error).splitlines()[0]
                raise GradgateError(f"Differentiating the reference raised {cause}") from error
        return [grad.numpy() for grad in grads]

    def smooth_autograd(
        self, arguments: Mapping[str, Array], names: Sequence[str], upstream: Sequence[Array]
    ) -> list[Array]:
        """As `autograd`, but with NaN where a gradient jumps, since either side is right there."""
        grads, rng = self.autograd(arguments, names, upstream), np.random.default_rng(0)
        if not all(np.isfinite(grad).all() for grad in grads):
            raise UndefinedError("the reference's gradient is not finite")
        allowed = [KINK * np.abs(grad).max() for grad in grads]
        noise = {x: magnitudes(arguments[x]) * rng.normal(size=arguments[x].shape) for x in names}
        for nudge in (NUDGE, -NUDGE):
            nudged = {**arguments, **{x: arguments[x] + nudge * noise[x] for x in names}}
            pairs = zip(grads, self.autograd(nudged, names, upstream), allowed, strict=True)
            grads = [np.where(np.abs(a - b) <= most, a, np.nan) for a, b, most in pairs]
        return grads

    def _outputs(self, arguments: Mapping[str, Any]) -> list[Any]:
        try:
            returned = self.fn(*arguments.values())
        except (Exception, SystemExit) as error:
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in arguments.items())
            cause = describe_error(error).splitlines()[0]
            raise GradgateError(f"Given {shapes}, the reference raised {cause}") from error
        outputs = list(returned) if isinstance(returned, tuple | list) else [returned]
        if self.library == NUMPY:
            outputs = [np.float64(y) if isinstance(y, float) else y for y in outputs]
        prefix = "torch." if self.library == TORCH else ""
        for y in outputs or [returned]:
            if not str(dtype := getattr(y, "dtype", "")).startswith(f"{prefix}float"):
                what = f"an array of {dtype}" if dtype else describe(y)
                raise GradgateError(f"The reference must return arrays of floats, not {what}.")
        return outputs


def open_reference(fn: Callable[..., Any], arguments: Mapping[str, Array]) -> Reference:
    """Find which library's arrays `fn` takes, by trying `arguments`.

    Some code runs on both with different meanings, so the likelier library goes first.
    """
    names = getattr(getattr(fn, "__code__", None), "co_names", ())
    uses_numpy = any(getattr(fn, "__globals__", {}).get(name) is np for name in names)
    libraries = [NUMPY, TORCH] if "torch" in sys.modules else [NUMPY]
    if "torch" in imported_by(fn) and not uses_numpy:
        libraries.reverse()
    title, errors = getattr(fn, "__name__", "").strip("<>") or "reference", []
    for reference in (Reference(fn, title, library) for library in libraries):
        try:
            reference(arguments)
            return reference
        except GradgateError as error:
            errors.append(error)
    raise errors[0]
