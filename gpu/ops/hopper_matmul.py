"""A linear layer's matmuls on Hopper, fused with its LoRA adapter and with its activation.

With `scales`, a and b are FP8's codes. Then b is always (n,k), only `lora_w` is as stated, and the
activations can write their results in other `forms`.
"""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.fp8 import Forms, Fp8Matrix, Output
from gradgate.gpu.ops.swiglu import activation_defines
from gradgate.gpu.tensor import Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.fp8 import BLOCK
from gradgate.oracle.spec.layers import Activation

# As in hopper_epilogue.cuh and hopper_matmul.cuh.
SUM, SWIGLU, SWIGLU_BACKWARD, SQUARED_RELU, SQUARED_RELU_BACKWARD = range(5)
ROWS, COLUMNS, CLUSTER, THREADS, RUN = 128, 256, 2, 384, 8
SHARED_BYTES = 211 << 10

LEAST_BUSY = 0.8  # an estimate of where cuBLASLt's smaller tiles begin to win


class LoraTerm(NamedTuple):
    """The term lora_x lora_w that an adapter adds: (x Aᵀ) Bᵀ forward, and (dy B) A backward."""

    lora_x: Tensor | None = None
    lora_w: Tensor | None = None


class Scales(NamedTuple):
    """The scales of a matmul's factors in FP8."""

    a_scales: Tensor | None = None
    b_scales: Tensor | None = None


NO_ADAPTER, UNSCALED = LoraTerm(), Scales()


class Factors(NamedTuple):
    """A matmul's two factors, in FP8 if they have scales."""

    a: Tensor
    b: Tensor
    scales: Scales = UNSCALED

    @classmethod
    def of(cls, a: Fp8Matrix, b: Fp8Matrix) -> "Factors":
        return cls(a.codes, b.codes, Scales(a.scales, b.scales))


class Epilogue(NamedTuple):
    """What becomes of the result, as in hopper_epilogue.cuh. `out` has n columns."""

    kind: int
    out: Output
    n: int
    side: Tensor | None = None
    gate_up: Tensor | None = None
    activation: Activation = "silu"


def suits(p: Program, m: int, n: int, k: int, rank: int) -> bool:
    """Says whether the ops below take these sizes here, and their tiles keep the GPU busy."""
    if not p.hopper or n % RUN or k % RUN or rank % RUN:
        return False
    tiles, clusters = tile_count(m, n), p.runtime.processors // CLUSTER
    return tiles >= LEAST_BUSY * clusters * ceil_div(tiles, clusters)


@op
def adapted_matmul(
    p: Program,
    a: Tensor,
    b: Tensor,
    transpose_b: bool,
    lora: LoraTerm,
    add: Tensor | None = None,
    scales: Scales = UNSCALED,
    out: Tensor | None = None,
) -> Tensor:
    """Returns a b + lora_x lora_w + add. `lora_w` is transposed if b is."""
    out = out or _result(p, a, b, transpose_b, scales)
    epilogue = Epilogue(SUM, Output(out), out.shape[1], side=add)
    launch(p, Factors(a, b, scales), transpose_b, lora, epilogue)
    return out


class SwigluResult(NamedTuple):
    gate_up: Tensor
    y: Tensor


@op
def matmul_swiglu_forward(
    p: Program,
    a: Tensor,
    b: Tensor,
    lora: LoraTerm,
    activation: Activation = "silu",
    scales: Scales = UNSCALED,
    forms: int = Forms.VALUES,
) -> SwigluResult:
    """Returns gate_up (rows,2F) = a bᵀ + lora_x lora_wᵀ, and its SwiGLU (rows,F)."""
    gate_up, y = p.empty(a.shape[0], b.shape[0]), p.empty(a.shape[0], b.shape[0] // 2)
    out = Output.of(p, "y", y, forms)
    epilogue = Epilogue(SWIGLU, out, y.shape[1], gate_up=gate_up, activation=activation)
    launch(p, Factors(a, b, scales), True, lora, epilogue)
    return SwigluResult(gate_up, y)


@op
def matmul_swiglu_backward(
    p: Program,
    a: Tensor,
    b: Tensor,
    lora: LoraTerm,
    gate_up: Tensor,
    activation: Activation = "silu",
) -> Tensor:
    """Turns `gate_up` into its gradient, given dy = a b + lora_x lora_w. Returns y, recomputed."""
    y = _result(p, a, b, False, UNSCALED)
    epilogue = Epilogue(SWIGLU_BACKWARD, Output(y), y.shape[1], gate_up, gate_up, activation)
    launch(p, Factors(a, b), False, lora, epilogue)
    return y


@op
def matmul_squared_relu_forward(
    p: Program,
    a: Tensor,
    b: Tensor,
    lora: LoraTerm,
    scales: Scales = UNSCALED,
    forms: int = Forms.VALUES,
) -> Tensor:
    """Returns the squared ReLU of a bᵀ + lora_x lora_wᵀ."""
    out = _result(p, a, b, True, scales)
    epilogue = Epilogue(SQUARED_RELU, Output.of(p, "out", out, forms), out.shape[1])
    launch(p, Factors(a, b, scales), True, lora, epilogue)
    return out


@op
def matmul_squared_relu_backward(
    p: Program,
    a: Tensor,
    b: Tensor,
    lora: LoraTerm,
    y: Tensor,
    scales: Scales = UNSCALED,
    forms: int = Forms.VALUES,
) -> Tensor:
    """Returns the gradient of the squared ReLU's input, given y and dy = a b + lora_x lora_w."""
    out = _result(p, a, b, False, scales)
    epilogue = Epilogue(SQUARED_RELU_BACKWARD, Output.of(p, "out", out, forms), out.shape[1], y)
    launch(p, Factors(a, b, scales), False, lora, epilogue)
    return out


def tile_count(m: int, columns: int) -> int:
    """The output's tiles, each of which a cluster takes."""
    return ceil_div(m, CLUSTER * ROWS) * ceil_div(columns, COLUMNS)


def launch(
    p: Program, factors: Factors, transposed: bool, lora: LoraTerm, epilogue: Epilogue
) -> None:
    (a, b, scales), (kind, out, n, side, gate_up, activation) = factors, epilogue
    (m, k), (lora_x, lora_w) = a.shape, lora
    columns, rank = 2 * n if kind == SWIGLU else n, lora_x.shape[1] if lora_x else 0
    if bool(lora_x) != bool(lora_w):
        raise ValueError("Give both of an adapter's operands, or neither.")
    expect_shape((m, rank), lora_x)
    expect_shape((columns, rank) if transposed else (rank, columns), lora_w)
    expect_shape((m, n), out.values)
    expect_shape((m, 2 * n), gate_up)
    expect_shape((m, 2 * n if kind == SWIGLU_BACKWARD else n), side)
    for size in (n, k, rank):
        expect_multiple(RUN, size)
    tensors = {"a": a, "b": b, "side": side, "gate_up": gate_up, "out": out.values}
    tensors |= lora._asdict() | {"out_map": out.values}
    expect_aligned(*tensors.values())
    arguments: dict[str, Argument] = {**tensors, "m": m, "n": n, "k": k, "rank": rank}
    defines = {"EPILOGUE": kind, "TRANSPOSED": int(transposed)} | activation_defines(activation)
    if scales.a_scales and scales.b_scales:
        Fp8Matrix(a, scales.a_scales).expect(m, k)
        Fp8Matrix(b, scales.b_scales).expect(columns, k)
        expect_multiple(BLOCK if kind == SWIGLU else RUN, n)
        arguments |= {"wide": None, "parts": 1, "accumulate": False, **scales._asdict()}
        arguments |= out.arguments("out")
        defines |= {"WIDE": 0, "OUT_FORMS": out.forms}
        _launch(p, "hopper_fp8_matmul", tile_count(m, columns), arguments, **defines)
    elif out.codes:
        raise ValueError("Only the kernel on FP8 writes it.")
    else:
        expect_shape((columns, k) if transposed else (k, columns), b)
        _launch(p, "hopper_matmul", tile_count(m, columns), arguments, **defines)


def launch_wide(p: Program, factors: Factors, wide: Tensor, accumulate: bool) -> None:
    """Launches a bᵀ on FP8, with its sum split among the parts of `wide`, if it has any."""
    (a, b, scales), (parts, m, n) = factors, (1, *wide.shape)[-3:]
    arguments: dict[str, Argument] = dict.fromkeys(
        ("side", "gate_up", "out_map", *LoraTerm._fields)
    )
    arguments |= Output(None).arguments("out")
    arguments |= {"a": a, "b": b, "wide": wide, "accumulate": accumulate, **scales._asdict()}
    arguments |= {"m": m, "n": n, "k": a.shape[1], "rank": 0, "parts": parts}
    tiles = parts * tile_count(m, n)
    _launch(p, "hopper_fp8_matmul", tiles, arguments, WIDE=1, EPILOGUE=SUM, TRANSPOSED=1)


def _result(p: Program, a: Tensor, b: Tensor, transposed: bool, scales: Scales) -> Tensor:
    return p.empty(a.shape[0], b.shape[0 if transposed or scales != UNSCALED else 1])


def _launch(
    p: Program, kernel: str, tiles: int, arguments: dict[str, Argument], **defines: int
) -> None:
    blocks = CLUSTER * min(tiles, p.runtime.processors // CLUSTER)
    p.launch(p.variant(kernel, **defines), kernel, blocks, THREADS, SHARED_BYTES, **arguments)
