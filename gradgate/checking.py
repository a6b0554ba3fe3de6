"""`gradgate.check`: someone else's kernel against the oracle."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from gradgate.oracle.spec.errors import GradgateError, check_choice, check_size
from gradgate.parity.check.calling import Caller
from gradgate.parity.check.cases import list_cases, real_sizes
from gradgate.parity.check.dtypes import dtype_of
from gradgate.parity.check.frameworks import CPU, open_framework
from gradgate.parity.check.limits import Limits
from gradgate.parity.check.op import Op
from gradgate.parity.check.ops import open_op
from gradgate.parity.check.own.discovery import discover_op
from gradgate.parity.check.own.inputs import least_sizes, read_inputs
from gradgate.parity.check.report import CheckReport
from gradgate.parity.check.run import Checker

__all__ = ["CheckReport", "check"]


def check(
    op: str | Callable[..., Any],
    fn: Callable[..., Any],
    framework: str | None = None,
    *,
    inputs: Mapping[str, str] | None = None,
    dtype: Any = "float32",
    device: Any = None,
    multiple_of: Mapping[str, int] | None = None,
    at_least: Mapping[str, int] | None = None,
    at_most: Mapping[str, int] | None = None,
    one_of: Mapping[str, int | Collection[int]] | None = None,
    sizes: Mapping[str, int] | Sequence[Mapping[str, int]] | None = None,
    contiguous: bool = False,
    overwrites: Collection[str] = (),
    forward_only: bool = False,
    grouped: bool = False,
    window: bool = False,
    documents: bool = False,
    state: bool = False,
    interleaved: bool = False,
    eps: float | None = None,
    reduction: str | None = None,
    seed: int = 0,
) -> CheckReport:
    """Hold `fn`'s output and gradients to the oracle's, over awkward shapes and values.

        attention             fn(q, k, v)                all [B,T,H,N]; causal, scaled by 1/√N
        moba                  fn(q, k, v, chunk, top_k)  the own block and `top_k` earlier ones
        wkv7                  fn(r, w, k, v, a, b)       all [B,T,H,N]; the decay is exp(-exp(w))
        gated_delta_rule      fn(q, k, v, g, beta)       g and beta [B,T,H]; the decay is exp(g)
        rope                  fn(x, cos, sin)            [B,T,H,N], and tables [T,N/2]
        swiglu                fn(gate, up)               both [B,T,C]
        layer_norm            fn(x, weight, bias)        x [B,T,C]; `eps` is 1e-5
        rms_norm              fn(x, weight)              x [B,T,C]; `eps` is 1e-6
        cross_entropy         fn(logits, targets)        [T,V], [T] -> each loss; -100 is ignored
        linear_cross_entropy  fn(x, weight, targets)     [T,C], [V,C], [T] -> each loss

    For an op of your own, `op` is its forward in plain NumPy or PyTorch, and `inputs` has the shape
    of each argument, as in `{"x": "B T C", "scale": "C"}`.

    For "torch" and "jax", `fn` is the forward. For "numpy" and "cupy" it returns
    `(output, backward)`, and `backward(doutput)` returns the inputs' gradients. By default the
    framework is the one that `fn`'s module imports, and the device is a GPU if it has one.

    `multiple_of`, `at_least`, `at_most` and `one_of` declare the sizes that `fn` takes, as in
    `multiple_of={"T": 16}`. With `grouped`, k and v have fewer heads, or in gated_delta_rule q and
    k. With `state`, wkv7 and gated_delta_rule take a state after their inputs and return
    `(y, final_state)`. With `documents`, the last argument is `positions` [B,T], where a 0 starts a
    document. `reduction` is "none", "mean" or "sum".
    With `window`, attention takes after `v` how many keys a query sees, its own included.

    `sizes` are real ones to check as well; on a GPU there are some by default. `contiguous`
    declares that `fn` takes no strided views, `overwrites` the inputs that it may change, and
    `forward_only` that it has no backward.

    Whatever `fn` does wrong, raising included, is in the report. Only bad arguments raise.
    """
    return prepare_check(**locals()).run()


def prepare_check(
    op: Any,
    fn: Any,
    framework: str | None,
    inputs: Any,
    dtype: Any,
    device: Any,
    sizes: Any,
    contiguous: bool,
    overwrites: Any,
    forward_only: bool,
    seed: int,
    **options: Any,
) -> Checker:
    """Validate the arguments of `check`. The `options` are its limits and those of the ops."""
    declared = {
        kind: options.pop(kind) for kind in ("multiple_of", "at_least", "at_most", "one_of")
    }
    if not callable(fn):
        raise GradgateError(f"fn must be a function, not {type(fn).__name__}.")
    check_size("seed", seed, 0)
    given = {key: x for key, x in options.items() if x is not None and x is not False}
    chosen: Op
    if callable(op):
        for key in given:
            raise GradgateError(f"Your own op has no option {key}.")
        shapes = read_inputs(inputs)
        limits = Limits(least_sizes(shapes), **declared)
        chosen = discover_op(op, shapes, limits, backward=not forward_only)
    else:
        chosen = open_op(op, **given)
        if inputs is not None:
            raise GradgateError(f"{op} has its own inputs; only a reference function takes them.")
        limits = Limits(chosen.least, **declared)
    names = [overwrites] if isinstance(overwrites, str) else overwrites
    if not isinstance(names, Collection):
        raise GradgateError(f"overwrites must be a list of names, not {overwrites!r}.")
    for name in names:
        check_choice("overwrites", name, chosen.given)

    stored, library = dtype_of(dtype), open_framework(framework, fn, device)
    real = real_sizes(chosen, sizes, on_cpu=library.device == CPU)
    cases = list_cases(chosen, limits, library.mutable and not contiguous, real)
    left_out = {"real sizes": not real, "strided inputs": contiguous, "gradients": forward_only}
    unchecked = [what for what, out in left_out.items() if out]
    call = Caller(fn, library, stored, forward_only)
    return Checker(chosen, call, cases, seed, names, limits.describe(), unchecked)
