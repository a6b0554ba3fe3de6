"""The parameter table: checkpoint names, shapes and optimiser groups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.layers import Linear, Shape, shapes_of
from gradgate.oracle.spec.lora import adapter_names, token_rows_name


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
    def is_matrix(self) -> bool:
        """Whether matmuls read it. All other parameters are read elementwise."""
        return len(self.shape) == 2 and not self.name.endswith("r_k")

    @property
    def decays(self) -> bool:
        return self.name.endswith(".weight") and len(self.shape) == 2


def parameter_table(config: ModelConfig) -> dict[str, Parameter]:
    """Every parameter that takes part in the forward pass: in the order of use, adapters last."""
    ends, matrix = config.ends, (config.vocab_size, config.width)
    between = shapes_of(
        ends.embedding_norm, ends.layer_inputs, *config.layer_specs, ends.final_norm
    )
    shapes = {ends.embedding: matrix, **between, ends.head: matrix}
    linears = config.linears if config.quantize else ()
    quantized = {linear.weight for linear in linears if linear.module not in config.unquantized}
    parameters = (
        Parameter(name, shape, config.trains(name), name in quantized, config.lr_scale(name))
        for name, shape in shapes.items()
    )
    return {parameter.name: parameter for parameter in (*parameters, *_adapter(config))}


def trainable_table(config: ModelConfig) -> dict[str, Parameter]:
    return {name: p for name, p in parameter_table(config).items() if p.trainable}


def parameter_count(config: ModelConfig) -> int:
    return sum(parameter.size for parameter in parameter_table(config).values())


def adapted_linears(config: ModelConfig) -> list[Linear]:
    return [x for x in config.linears if config.lora and x.target in config.lora.targets]


def trained_tokens(config: ModelConfig) -> list[int]:
    """The tokens for which the adapter has its own rows of the embedding and the head."""
    return list(config.lora.tokens) if config.lora else []


def token_rows(config: ModelConfig) -> dict[str, str]:
    """The names of the adapter's token rows, by the matrix in which they replace frozen ones."""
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
    for x in adapted_linears(config):
        yield from map(Parameter, adapter_names(x.module), ((rank, x.inputs), (x.outputs, rank)))
    yield from rows[1:]  # the head's, unless it is tied
