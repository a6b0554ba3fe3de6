"""`gradgate.check`: someone else's kernel against the oracle."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from gradgate.oracle.spec.errors import GradgateError, check_size
from gradgate.parity.check.dtypes import dtype_of
from gradgate.parity.check.frameworks import open_framework
from gradgate.parity.check.limits import Limits
from gradgate.parity.check.ops import open_op
from gradgate.parity.check.report import CheckReport
from gradgate.parity.check.run import run_check

__all__ = ["CheckReport", "check"]


def check(
    op: str,
    fn: Callable[..., Any],
    framework: str | None = None,
    *,
    dtype: Any = "float32",
    device: Any = None,
    multiple_of: Mapping[str, int] | None = None,
    at_least: Mapping[str, int] | None = None,
    at_most: Mapping[str, int] | None = None,
    one_of: Mapping[str, int | Collection[int]] | None = None,
    grouped: bool = False,
    documents: bool = False,
    state: bool = False,
    eps: float | None = None,
    reduction: str | None = None,
    seed: int = 0,
) -> CheckReport:
    """Hold `fn`'s output and gradients to the oracle's, over awkward shapes and values.

        attention      fn(q, k, v)                all [B,T,H,N]; causal, scaled by 1/√N
        moba           fn(q, k, v, chunk, top_k)  the own block and `top_k` earlier ones
        wkv7           fn(r, w, k, v, a, b)       all [B,T,H,N]; the decay is exp(-exp(w))
        layer_norm     fn(x, weight, bias)        x [B,T,C]; `eps` is 1e-5
        rms_norm       fn(x, weight)              x [B,T,C]; `eps` is 1e-6
        cross_entropy  fn(logits, targets)        [T,V], [T] -> each token's loss; -100 is ignored

    For "torch" and "jax", `fn` is the forward. For "numpy" and "cupy" it returns
    `(output, backward)`, and `backward(doutput)` returns the inputs' gradients. By default the
    framework is the one that `fn`'s module imports, and the device is a GPU if it has one.

    `multiple_of`, `at_least`, `at_most` and `one_of` declare the sizes that `fn` takes, as in
    `multiple_of={"T": 16}`. With `grouped`, k and v have fewer heads. With `state`, wkv7 takes a
    state after `b` and returns `(y, final_state)`. With `documents`, the last argument is
    `positions` [B,T], where a 0 starts a document. `reduction` is "none", "mean" or "sum".

    Whatever `fn` does wrong, raising included, is in the report. Only bad arguments raise.
    """
    options = {"grouped": grouped, "documents": documents, "state": state}
    chosen = open_op(op, **options, eps=eps, reduction=reduction)
    if not callable(fn):
        raise GradgateError(f"fn must be a function, not {type(fn).__name__}.")
    check_size("seed", seed, 0)
    limits = Limits(
        chosen.least, multiple_of=multiple_of, at_least=at_least, at_most=at_most, one_of=one_of
    )
    real = dtype_of(dtype)
    return run_check(chosen, fn, open_framework(framework, fn, device), real, limits, seed)
