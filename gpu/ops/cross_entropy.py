"""Cross-entropy with L2Wrap, whose gradient replaces the logits."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.ops.fp8 import Forms, Output, output_arguments
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.errors import GradgateError

MAX_VOCABULARY = 2**24  # a token's number is compared as a float
KEPT_BYTES = 96 << 10  # of a row, in shared memory; every GPU has room for that
STEP = 256  # the logits that a warp takes at a time, at most


@op
def cross_entropy(
    p: Program,
    logits: Tensor,
    targets: Tensor,
    loss_scales: Tensor,
    V: int,
    token_weights: Tensor | None = None,
    cap: float = 0.0,
    forms: int = Forms.VALUES,
) -> Tensor:
    """logits (rows, V padded to a multiple of 8) -> each row's weighted loss (rows,1).

    A `cap` soft-caps the logits first.
    """
    rows, stride = logits.shape
    expect_shape((rows,), targets, token_weights)
    expect_shape((2,), loss_scales)
    expect_aligned(logits)
    if V > MAX_VOCABULARY:
        raise GradgateError(f"The kernels take vocabularies up to {MAX_VOCABULARY}, not {V}.")
    kept = stride - STEP * max(ceil_div(stride - KEPT_BYTES // p.real.itemsize, STEP), 0)
    if stride % 8 or not stride - kept <= V <= stride:
        raise ValueError(f"{V} logits cannot be padded to {stride}.")
    losses = p.empty(rows, 1, dtype=FLOAT32)
    threads = 64 if V <= 1024 else 256 if V <= 16384 else 512
    gradient, defines = output_arguments({"dlogits": Output.of(p, "logits", logits, forms)})
    p.launch(
        p.variant("cross_entropy", CAPPED=int(cap > 0), **defines),
        "cross_entropy",
        rows,
        threads,
        kept * p.real.itemsize,
        logits=logits,
        targets=targets,
        loss_scales=loss_scales,
        token_weights=token_weights,
        losses=losses,
        cap=cap,
        V=V,
        stride=stride,
        kept=kept,
        **gradient,
    )
    return losses
