"""LoRA on RWKV, by its definition: each adapted matrix is W + scale · B A."""

from gradgate.oracle.spec.arrays import Grads, Weights
from gradgate.oracle.spec.config import RwkvConfig
from gradgate.oracle.spec.lora import adapter_names
from gradgate.oracle.spec.parameters import adapted_modules, token_rows, trained_tokens
from gradgate.oracle.token_rows import with_token_rows


def merge_forward(weights: Weights, config: RwkvConfig) -> Weights:
    """-> the weights of a plain model that computes the same."""
    merged = dict(with_token_rows(weights, config))
    scale = config.lora.scale if config.lora else 0
    for module in adapted_modules(config):
        a, b = adapter_names(module)
        merged[f"{module}.weight"] = weights[f"{module}.weight"] + scale * weights[b] @ weights[a]
    return merged


def merge_backward(dmerged: Grads, weights: Weights, config: RwkvConfig) -> Grads:
    """-> the adapter's gradients."""
    tokens, scale = trained_tokens(config), config.lora.scale if config.lora else 0
    grads = {rows: dmerged[matrix][tokens] for matrix, rows in token_rows(config).items()}
    for module in adapted_modules(config):
        (a, b), d = adapter_names(module), scale * dmerged[f"{module}.weight"]
        grads[a], grads[b] = weights[b].T @ d, d @ weights[a].T
    return grads
