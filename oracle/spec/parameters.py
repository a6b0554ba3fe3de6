"""The parameter table: checkpoint names, shapes and optimiser groups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gradgate.oracle.spec.config import HEAD_SIZE, Block, ModelConfig, RwkvConfig
from gradgate.oracle.spec.lora import PROJECTIONS, adapter_names, token_rows_name
from gradgate.oracle.spec.transformer import EMBEDDING, TransformerConfig

Shape = tuple[int, ...]

# What the time-mix's six token shifts feed. The three square products come first.
SHIFTS = "rkvwag"
STATE = "att.time_state"  # (H, value channel, key channel)


@dataclass(frozen=True)
class Parameter:
    """A tensor of a model, with its place in the optimiser's groups. Only matrices decay.

    One that is not `trainable` has no gradient and no moments, and may be `quantized`.
    """

    name: str
    shape: Shape
    trainable: bool = True
    quantized: bool = False
    lr_scale: float = 1.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_factor(self) -> bool:
        """Whether matrix products read it."""
        return len(self.shape) == 2 and not self.name.endswith("r_k")

    @property
    def decays(self) -> bool:
        return self.name.endswith(".weight") and len(self.shape) == 2


def parameter_table(config: ModelConfig) -> dict[str, Parameter]:
    """Every parameter that takes part in the forward pass: in the order of use, adapters last."""
    parameters = _rwkv(config) if isinstance(config, RwkvConfig) else _transformer(config)
    return {parameter.name: parameter for parameter in (*parameters, *_adapter(config))}


def trainable_table(config: ModelConfig) -> dict[str, Parameter]:
    return {name: p for name, p in parameter_table(config).items() if p.trainable}


def parameter_count(config: ModelConfig) -> int:
    return sum(parameter.size for parameter in parameter_table(config).values())


def adapted_modules(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """Those that have an adapter, each with its outputs and inputs."""
    return {
        prefix + path: config.projection_shape(projection)
        for prefix in config.layer_prefixes
        for projection, path in config.projections.items()
        if config.lora and projection in config.lora.targets
    }


def trained_tokens(config: ModelConfig) -> list[int]:
    """Those for which the adapter has rows of its own."""
    return list(config.lora.tokens) if config.lora else []


def token_rows(config: ModelConfig) -> dict[str, str]:
    """The names of those rows, by the name of the matrix in which they replace others."""
    matrices = (config.embedding, config.head) if trained_tokens(config) else ()
    return {matrix: token_rows_name(matrix) for matrix in matrices}


def _adapter(config: ModelConfig) -> Iterator[Parameter]:
    if not (lora := config.lora):
        return
    rank, shape = lora.rank, (len(lora.tokens), config.width)
    rows = [
        Parameter(name, shape, lr_scale=lora.token_lr_scale if matrix == config.head else 1.0)
        for matrix, name in token_rows(config).items()
    ]
    yield from rows[:1]  # the embedding's
    for module, (outputs, inputs) in adapted_modules(config).items():
        yield from map(Parameter, adapter_names(module), ((rank, inputs), (outputs, rank)))
    yield from rows[1:]  # the head's, unless it is tied


def _transformer(config: TransformerConfig) -> list[Parameter]:
    C, N = config.width, config.head_size
    shapes: dict[str, Shape] = {EMBEDDING: (config.vocab_size, C)}
    quantized = set()
    for prefix in config.layer_prefixes:
        shapes[f"{prefix}input_layernorm.weight"] = (C,)
        for projection, path in PROJECTIONS.items():
            module, (outputs, inputs) = prefix + path, config.projection_shape(projection)
            if projection == "o" and config.qk_norm:
                shapes |= {f"{prefix}self_attn.{c}_norm.weight": (N,) for c in "qk"}
            if projection == "gate":
                shapes[f"{prefix}post_attention_layernorm.weight"] = (C,)
            shapes[f"{module}.weight"] = (outputs, inputs)
            if projection in ("q", "k", "v") and config.qkv_bias:
                shapes[f"{module}.bias"] = (outputs,)
            if config.quantize and module not in config.unquantized:
                quantized.add(f"{module}.weight")
    shapes |= {"model.norm.weight": (C,), config.head: (config.vocab_size, C)}
    return [Parameter(n, shape, config.trains_base, n in quantized) for n, shape in shapes.items()]


def _rwkv(config: RwkvConfig) -> list[Parameter]:
    root, embedding = config.prefix, (config.vocab_size, config.width)
    shapes: dict[str, Shape] = {config.embedding: embedding}
    shapes |= _norm(f"{root}blocks.0.ln0", config)
    for block in config.blocks:
        shapes |= {block.prefix + name: shape for name, shape in _block(block, config).items()}
    shapes |= _norm(f"{root}ln_out", config)
    shapes[config.head] = embedding
    projections = tuple(f"{path}.weight" for path in config.projections.values())
    trained = "moba." if config.train_only == "attention" else ""
    return [
        Parameter(
            name,
            shape,
            trainable=name.startswith(trained) if config.trains_base else name.endswith(STATE),
            quantized=bool(config.quantize) and name.endswith(projections),
            lr_scale=2.0 if name.endswith("att.w0") else 1.0,
        )
        for name, shape in shapes.items()
    ]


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
    if config.has_state:
        shapes[STATE] = (config.heads, HEAD_SIZE, HEAD_SIZE)
    return shapes | _norm("att.ln_x", config) | {"att.r_k": (config.heads, HEAD_SIZE)}
