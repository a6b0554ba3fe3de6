"""The parameter table: checkpoint names, shapes and optimiser groups."""

import math
from dataclasses import dataclass

from oracle.spec.config import HEAD_SIZE, Block, RwkvConfig

Shape = tuple[int, ...]

# What the time-mix's six token shifts feed. The three square products come first.
SHIFTS = "rkvwag"


@dataclass(frozen=True)
class Parameter:
    """A trainable tensor, with its place in RWKV-LM's optimiser groups."""

    name: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def lr_scale(self) -> float:
        return 2.0 if self.name.endswith("att.w0") else 1.0

    @property
    def decays(self) -> bool:
        return self.name.endswith(".weight") and len(self.shape) == 2


def parameter_table(config: RwkvConfig) -> dict[str, Parameter]:
    """Every parameter that takes part in the forward pass, in the order of use."""
    root, embedding = config.prefix, (config.vocab_size, config.width)
    shapes: dict[str, Shape] = {f"{root}emb.weight": embedding}
    shapes |= _norm(f"{root}blocks.0.ln0", config)
    for block in config.blocks:
        shapes |= {block.prefix + name: shape for name, shape in _block(block, config).items()}
    shapes |= _norm(f"{root}ln_out", config)
    shapes[f"{root}head.weight"] = embedding
    return {name: Parameter(name, shape) for name, shape in shapes.items()}


def parameter_count(config: RwkvConfig) -> int:
    return sum(parameter.size for parameter in parameter_table(config).values())


def _norm(name: str, config: RwkvConfig) -> dict[str, Shape]:
    return {f"{name}.weight": (config.width,), f"{name}.bias": (config.width,)}


def _block(block: Block, config: RwkvConfig) -> dict[str, Shape]:
    C, F = config.width, config.ffn_width
    shapes = _norm("ln1", config)
    if block.kind == "rwkv":
        shapes |= _time_mix(config, first=block.number == 0)
    shapes |= {f"att.{name}.weight": (C, C) for name in ("receptance", "key", "value", "output")}
    shapes |= _norm("ln2", config)
    return shapes | {"ffn.x_k": (1, 1, C), "ffn.key.weight": (F, C), "ffn.value.weight": (C, F)}


def _time_mix(config: RwkvConfig, first: bool) -> dict[str, Shape]:
    C = config.width
    vectors = [f"x_{c}" for c in SHIFTS] + ["w0", "a0", "k_k", "k_a"]
    ranks = config.low_rank._asdict()
    if first:  # block 0 has no earlier value to blend with
        del ranks["v"]
    else:
        vectors.append("v0")
    shapes: dict[str, Shape] = {f"att.{name}": (1, 1, C) for name in vectors}
    for c, rank in ranks.items():
        shapes |= {f"att.{c}1": (C, rank), f"att.{c}2": (rank, C)}
    return shapes | _norm("att.ln_x", config) | {"att.r_k": (config.heads, HEAD_SIZE)}
