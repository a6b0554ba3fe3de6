"""The time-mix's gates: from the raw projections to WKV's inputs."""

from typing import NamedTuple

from gradgate.oracle.ops.activations import sigmoid_backward, sigmoid_forward
from gradgate.oracle.ops.shapes import merge_heads, split_heads, sum_like
from gradgate.oracle.ops.soft_clamp import soft_clamp_backward, soft_clamp_forward
from gradgate.oracle.ops.unit_length import unit_length_backward, unit_length_forward
from gradgate.oracle.spec.arrays import Array, Grads, Weights


class Raw(NamedTuple):
    """Projections (B,T,C) of the shifted input: the key, and the low-rank w and a."""

    k: Array
    w: Array
    a: Array


class Gated(NamedTuple):
    """WKV's decay and keys, each (B,T,C)."""

    w: Array
    k: Array
    a: Array
    b: Array


def gates_forward(raw: Raw, p: Weights) -> Gated:
    rate = sigmoid_forward(p["a0"] + raw.a)  # how much of the old value this token replaces
    erase_key = merge_heads(unit_length_forward(split_heads(raw.k * p["k_k"])))
    return Gated(
        w=soft_clamp_forward(p["w0"] + raw.w),
        k=raw.k * (1 + (rate - 1) * p["k_a"]),
        a=-erase_key,
        b=erase_key * rate,
    )


def gates_backward(d: Gated, raw: Raw, p: Weights) -> tuple[Raw, Grads]:
    rate = sigmoid_forward(p["a0"] + raw.a)
    scaled_key = split_heads(raw.k * p["k_k"])
    erase_key = merge_heads(unit_length_forward(scaled_key))

    # The erase key feeds a and b; the rate feeds b and k; the raw key feeds k and the erase key.
    dscaled_key = merge_heads(unit_length_backward(split_heads(d.b * rate - d.a), scaled_key))
    drate = d.b * erase_key + d.k * raw.k * p["k_a"]
    draw = Raw(
        k=d.k * (1 + (rate - 1) * p["k_a"]) + dscaled_key * p["k_k"],
        w=soft_clamp_backward(d.w, p["w0"] + raw.w),
        a=sigmoid_backward(drate, rate),
    )
    per_token = {
        "w0": draw.w,
        "a0": draw.a,
        "k_k": dscaled_key * raw.k,
        "k_a": d.k * raw.k * (rate - 1),
    }
    return draw, {name: sum_like(grad, p[name]) for name, grad in per_token.items()}
