"""Finds the layer to which a parameter, or a call of an op, belongs."""

import re
from collections.abc import Sequence

from gradgate.gpu.graph.program import Call
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.parameters import parameter_table

EMBEDDING, HEAD, OUTPUTS = "embedding", "head", "outputs"
ADAPTED = "base_model.model."  # before the module's name in an adapter's
NORM = re.compile(r"(ln[012]|ln_out|layernorm|model\.norm)\.weight$")


def layer_of(name: str) -> str:
    """Return the layer of a parameter, the loss or the logits. The last norm is in the head."""
    if numbered := re.match(r"(.*?\.\d+)\.", name.removeprefix(ADAPTED)):
        return numbered[1]
    if "." not in name:
        return OUTPUTS
    return EMBEDDING if re.search(r"(emb|embed_tokens)\.(weight$|token_adapter)", name) else HEAD


def layers_of(config: ModelConfig) -> tuple[str, ...]:
    """Return a model's layers in the order they run."""
    return (*dict.fromkeys(map(layer_of, parameter_table(config))), OUTPUTS)


def layers_of_calls(config: ModelConfig, calls: Sequence[Call]) -> list[str]:
    """Return each call's layer, or an empty name where that cannot be told.

    The norms mark the layers, and each is known by its weight: half a layer begins with a norm,
    and its backward ends with that norm's backward. If that writes the norm's output again, the
    later matmuls that read it belong to the same layer.
    """
    weights = {
        index: call.arguments.get("vectors") or call.arguments["weight"]
        for index, call in enumerate(calls)
        if call.name.startswith(("norm_shift_", "rms_norm_"))
    }
    norms = [layer_of(name) for name in parameter_table(config) if NORM.search(name)]
    found = [HEAD if call.phase == "head" else "" for call in calls]
    if len(set(weights.values())) != len(norms):
        return found
    named = dict(zip(dict.fromkeys(weights.values()), norms, strict=True))
    for phase, order in (("forward", 1), ("backward", -1)):
        layer = ""
        for index, call in list(enumerate(calls))[::order]:
            if call.phase == phase:
                if index in weights and call.name.endswith(phase):
                    layer = named[weights[index]]
                found[index] = layer or (EMBEDDING if call.name.startswith("embedding") else "")
    written_again: dict[Tensor, str] = {}
    for index, call in enumerate(calls):
        for x in call.arguments.values():
            if isinstance(x, Tensor) and x in written_again:
                found[index] = written_again[x]
        if call.name == "rms_norm_backward" and (y := call.arguments["y"]):
            written_again[y] = found[index]
    return found
