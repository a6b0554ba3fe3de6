"""Bugs in the launchers of Hopper's kernels and the 4-bit product, and in the wiring round them."""

from gradgate.gpu.sources import Edit
from gradgate.parity.planted.bug import Bug, Kind

BUGS = [
    Bug(
        "hopper-attention-too-little-shared",
        Kind.STRAY,
        Edit("ops/hopper_attention.py", "(3 << 10)", "(2 << 10)"),
        "hopper-attention-grouped",
        "attention_forward",
        check="launch",
    ),
    Bug(
        "product-launched-without-rank",
        Kind.TERM,
        Edit("ops/hopper_matmul.py", '"rank": rank}', '"rank": 0}'),
        "hopper-products",
        "adapted_matmul",
    ),
    Bug(
        "nf4-too-few-parts",
        Kind.STRAY,
        Edit("ops/nf4_matmul.py", "blocks + tiles - 1", "blocks"),
        "nf4-products",
        "nf4_matmul",
        check="launch",
    ),
    Bug(
        "folded-without-residual",
        Kind.WIRING,
        Edit("transformer/projection.py", "forward, adapter, add)", "forward, adapter)"),
        "hopper-lora",
        check="lora_A.weight",
        only="cosine ",
    ),
    Bug(
        "folded-swiglu-without-adapter",
        Kind.WIRING,
        Edit(
            "transformer/projection.py",
            "s.matrix(*self._names), self._adapted(x))",
            "s.matrix(*self._names), NO_ADAPTER)",
        ),
        "hopper-lora",
        check="down_proj.lora_B.weight",
        only="cosine ",
    ),
    Bug(
        "folded-swiglu-backward-without-adapter",
        Kind.WIRING,
        Edit("transformer/projection.py", "adapter, gate_up)", "NO_ADAPTER, gate_up)"),
        "hopper-lora",
        check="up_proj.lora_B.weight",
        only="cosine ",
    ),
    Bug(
        "packed-backward-without-adapter",
        Kind.WIRING,
        Edit(
            "transformer/projection.py",
            "self._names)), forward, add)",
            "self._names)), forward, add if forward else None)",
        ),
        "qwen3-packed",
        check="q_proj.lora_A.weight",
        only="lora_",
        precisions=("strict",),
    ),
    Bug(
        "down-learns-from-gradient",
        Kind.WIRING,
        Edit(
            "transformer/projection.py",
            "gate_up, x)\n        return x",
            "gate_up, x)\n        return dx",
        ),
        "qwen2-small",
        check="down_proj.weight",
        only="down_proj",
        precisions=("strict",),
    ),
    Bug(
        "projection-learns-before-norm",
        Kind.WIRING,
        Edit("transformer/layer.py", "reader.learn(y)", "reader.learn(self._x)"),
        "qwen2-small",
        check="q_proj.weight",
        only="_proj.weight",
        precisions=("strict",),
    ),
]
