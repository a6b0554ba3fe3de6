"""Llama 2 and 3, and the many models in their format, such as SmolLM2."""

from gradgate.oracle.spec.families.transformer import TransformerConfig


class Llama(TransformerConfig):
    family = gguf_architecture = "llama"
    gguf_ropes = "linear", "yarn", "divisors"
