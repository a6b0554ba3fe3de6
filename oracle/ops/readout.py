"""The time-mix's readout: normalise WKV's output per head, add the bonus, apply the gate."""

from gradgate.oracle.ops.bonus import bonus_backward, bonus_forward
from gradgate.oracle.ops.layer_norm import layer_norm_backward, layer_norm_forward
from gradgate.oracle.ops.shapes import merge_heads, split_heads
from gradgate.oracle.spec.arrays import Array, Grads, Weights

EPS = 64e-5


def readout_forward(y: Array, r: Array, k: Array, v: Array, g: Array, p: Weights) -> Array:
    """All (B,T,H,N)."""
    return _ungated(y, r, k, v, p) * g


def readout_backward(
    dout: Array, y: Array, r: Array, k: Array, v: Array, g: Array, p: Weights
) -> tuple[Array, Array, Array, Array, Array, Grads]:
    """-> dy, dr, dk, dv, dg, grads."""
    dz, dg = dout * g, dout * _ungated(y, r, k, v, p)
    dy, dweight, dbias = layer_norm_backward(dz, y, split_heads(p["ln_x.weight"]), EPS)
    dr, dk, dv, dr_k = bonus_backward(dz, r, k, v, p["r_k"])
    grads = {"ln_x.weight": merge_heads(dweight), "ln_x.bias": merge_heads(dbias), "r_k": dr_k}
    return dy, dr, dk, dv, dg, grads


def _ungated(y: Array, r: Array, k: Array, v: Array, p: Weights) -> Array:
    weight, bias = split_heads(p["ln_x.weight"]), split_heads(p["ln_x.bias"])
    return layer_norm_forward(y, weight, bias, EPS) + bonus_forward(r, k, v, p["r_k"])
