"""Counts the least work of a launch, for a roofline: its FLOPs, and each tensor moved once."""

import math
import re
from typing import NamedTuple

import numpy as np

from gradgate.gpu.launches import KernelLaunch, Launch, MatmulLaunch
from gradgate.gpu.ops.delta_rule import CHUNKS
from gradgate.gpu.ops.hopper_matmul import SWIGLU
from gradgate.gpu.tensor import Tensor, ceil_div

# Tensors that a kernel reads and then overwrites, so they count twice.
IN_PLACE = {
    "activation_forward": ("x",),
    "activation_backward": ("dy",),
    "adamw_update": ("weight", "m", "v"),
    "delta_rule_gradients": ("dv",),
    "moba_merge_outputs": ("y",),
    "rotary_backward": ("dqkv",),
}
# Tensors of which a kernel may touch very little, so they do not count.
IN_PART = {
    "embedding_forward": ("table",),
    "embedding_pieces": ("dy", "pieces"),
    "embedding_backward": ("pieces",),
    "moba_merge_gradients": ("dqkv",),
    "hopper_matmul": ("out_map",),  # which is `out` again
    "hopper_fp8_matmul": ("out_map",),
    **{f"hopper_moba_{x}": ("boxes",) for x in ("forward", "query_gradients", "key_gradients")},
}
OF_SOME_HEADS = ("parts", "part_lses", "tiles")
OF_ONE_SLICE = ("dstates", "dvalues", "dafter", "dbefore")
ATTENTION = re.compile("(attention|moba)_(forward|query_gradients|key_gradients)")


class Ceilings(NamedTuple):
    flops_per_s: float
    bytes_per_s: float
    fp8_flops_per_s: float | None = None


class Work(NamedTuple):
    flops: float = 0
    bytes: float = 0
    fp8_flops: float = 0

    def least_ms(self, ceilings: Ceilings) -> float:
        in_fp8 = self.fp8_flops / (ceilings.fp8_flops_per_s or ceilings.flops_per_s)
        return 1e3 * max(
            self.flops / ceilings.flops_per_s + in_fp8, self.bytes / ceilings.bytes_per_s
        )


def work_of(launch: Launch) -> Work:
    if isinstance(launch, MatmulLaunch):
        tensors = launch.a, launch.b, launch.add, launch.out
        return Work(launch.form.flops, sum(x.nbytes for x in tensors if x))
    names = (*launch.arguments, *IN_PLACE.get(launch.name, ()))
    whole = ((x, launch.arguments[x]) for x in names if x not in IN_PART.get(launch.name, ()))
    moved = sum(x.nbytes * _share(launch, name) for name, x in whole if isinstance(x, Tensor))
    if launch.name.endswith("matmul"):
        flops = _matmul_flops(launch)
        return Work(0, moved, flops) if "a_scales" in launch.arguments else Work(flops, moved)
    if ATTENTION.search(launch.name):
        return Work(_attention_flops(launch) * _share_of_heads(launch), moved)
    return Work(0, moved)


def _share(launch: KernelLaunch, name: str) -> float:
    """The part of a tensor that a launch takes: that of MoBA's heads, or of a row's slice."""
    if "first_head" in launch.arguments and name not in OF_SOME_HEADS:
        return _share_of_heads(launch)
    if "dstates" not in launch.arguments or name in OF_ONE_SLICE:
        return 1
    count, T = launch.arguments["count"], launch.arguments["T"]
    assert isinstance(count, int) and isinstance(T, int)
    return count / ceil_div(
        T, CHUNKS["fast" if ("FAST", 1) in launch.variant.defines else "strict"]
    )


def _share_of_heads(launch: KernelLaunch) -> float:
    H, heads = launch.arguments["H"], launch.arguments.get("heads", launch.arguments["H"])
    assert isinstance(H, int) and isinstance(heads, int)
    return heads / H


def _matmul_flops(launch: KernelLaunch) -> float:
    sizes = {name: x for name, x in launch.arguments.items() if isinstance(x, int)}
    halves = 2 if ("EPILOGUE", SWIGLU) in launch.variant.defines else 1
    out = launch.arguments.get("out")
    batch = math.prod(out.shape[:-2]) if isinstance(out, Tensor) else 1
    return 2 * batch * sizes["m"] * halves * sizes["n"] * (sizes["k"] + sizes.get("rank", 0))


def _attention_flops(launch: KernelLaunch) -> float:
    """Count two matmuls a kernel, with one document a row. Recomputed scores do not count."""
    qkv, listed, T = launch.arguments["qkv"], launch.arguments.get("queries"), launch.arguments["T"]
    H, chunk = launch.arguments["H"], launch.arguments.get("chunk", T)
    assert isinstance(qkv, Tensor) and isinstance(H, int) and isinstance(chunk, int)
    window = launch.arguments.get("window", T)
    assert isinstance(T, int) and isinstance(window, int)
    B = qkv.size // qkv.shape[-1] // T
    blocks_before, place = np.divmod(np.arange(T), chunk)
    seen = np.minimum(place + 1, window)
    if isinstance(listed, Tensor):
        selected = np.minimum(blocks_before, listed.shape[-1] // T) * chunk
        seen = selected + seen if launch.name.endswith("key_gradients") else selected
    return 4 * B * H * dict(launch.variant.defines)["HEAD_SIZE"] * float(seen.sum())
