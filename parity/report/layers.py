"""Finds the layer to which a parameter belongs."""

import re

from gradgate.gpu.model import EMBEDDING, HEAD
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.parameters import parameter_table

OUTPUTS = "outputs"
ADAPTED = "base_model.model."  # before the module's name in an adapter's


def layer_of(name: str) -> str:
    """Return the layer of a parameter, the loss or the logits. The last norm is in the head."""
    if ".ln0." in name:  # RWKV's norm of the embedding, despite its name
        return EMBEDDING
    if numbered := re.match(r"(.*?\.\d+)\.", name.removeprefix(ADAPTED)):
        return numbered[1]
    if "." not in name:
        return OUTPUTS
    return EMBEDDING if re.search(r"(emb|embed_tokens)\.|per_layer", name) else HEAD


def layers_of(config: ModelConfig) -> tuple[str, ...]:
    """Return a model's layers in the order they run."""
    return (*dict.fromkeys(map(layer_of, parameter_table(config))), OUTPUTS)
