"""RWKV-7 and RWKV-X with dense attention, on weights by their checkpoint names."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from gradgate.oracle.spec.families.rwkv import Block, RwkvConfig
from gradgate.oracle.spec.layers import HEAD_SIZE, SHIFTS
from gradgate.parity.peers.pytorch.wkv import wkv

Tensors = Mapping[str, Tensor]

QKV = ("receptance.weight", "key.weight", "value.weight")


def model_loss(
    input_ids: Tensor, targets: Tensor, weights: Tensors, config: RwkvConfig, recompute: bool
) -> Tensor:
    """Return the mean cross-entropy. With `recompute`, only each block's input is kept."""
    p = _under(weights, config.prefix)
    x, v_first = _norm(functional.embedding(input_ids, p["emb.weight"]), p, "blocks.0.ln0"), None
    for block in config.blocks:
        inputs = x, v_first, block, _under(weights, block.prefix)
        if recompute:
            x, v_first = checkpoint(_block, *inputs, use_reentrant=False)
        else:
            x, v_first = _block(*inputs)
    logits = linear(_norm(x, p, "ln_out"), p["head.weight"])
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention on q, k and v, all (B,T,H,N)."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def _block(
    x: Tensor, v_first: Tensor | None, block: Block, p: Tensors
) -> tuple[Tensor, Tensor | None]:
    normed, att = _norm(x, p, "ln1"), _under(p, "att.")
    if block.kind == "rwkv":
        mixed, v_first = _time_mix(normed, v_first, att)
    else:
        mixed = attention(*(_heads(linear(normed, att[name])) for name in QKV)).flatten(2)
    x = x + linear(mixed, att["output.weight"])
    return x + _channel_mix(_norm(x, p, "ln2"), _under(p, "ffn.")), v_first


def _time_mix(x: Tensor, v_first: Tensor | None, p: Tensors) -> tuple[Tensor, Tensor]:
    """Return the output before its projection, and the first block's value."""
    delta = _previous(x) - x
    shifted = {c: torch.addcmul(x, delta, p[f"x_{c}"]) for c in SHIFTS}
    r, k, v = (linear(shifted[c], p[name]) for c, name in zip("rkv", QKV, strict=True))
    w = functional.logsigmoid(p["w0"] + (shifted["w"] @ p["w1"]).tanh() @ p["w2"]) - 0.5
    rate = (p["a0"] + shifted["a"] @ p["a1"] @ p["a2"]).sigmoid()
    gate = (shifted["g"] @ p["g1"]).sigmoid() @ p["g2"]
    if v_first is None:
        v_first = v
    else:
        v = v + (v_first - v) * (p["v0"] + shifted["v"] @ p["v1"] @ p["v2"]).sigmoid()
    erase_key = functional.normalize(_heads(k * p["k_k"]), dim=-1)
    k = k * (1 + (rate - 1) * p["k_a"])

    r, w, k, v, rate = (_heads(z) for z in (r, w, k, v, rate))
    y = wkv(r, w, k, v, -erase_key, erase_key * rate).reshape(-1, x.shape[-1])
    y = functional.group_norm(y, r.shape[2], p["ln_x.weight"], p["ln_x.bias"], eps=64e-5)
    bonus = (r * k * p["r_k"]).sum(dim=-1, keepdim=True) * v
    return (y.view_as(x) + bonus.flatten(2)) * gate, v_first


def channel_mix_input(x: Tensor, x_k: Tensor) -> Tensor:
    return torch.addcmul(x, _previous(x) - x, x_k)


def _channel_mix(x: Tensor, p: Tensors) -> Tensor:
    hidden = linear(channel_mix_input(x, p["x_k"]), p["key.weight"]).relu()
    return linear(hidden * hidden, p["value.weight"])  # autocast would widen a power to float32


def _norm(x: Tensor, p: Tensors, name: str) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], p[f"{name}.weight"], p[f"{name}.bias"])


def _previous(x: Tensor) -> Tensor:
    return functional.pad(x, (0, 0, 1, -1))


def _heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, HEAD_SIZE))


def _under(weights: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
