"""The parts of a transformer that have weights, by their names in the checkpoint."""

from dataclasses import dataclass, field, replace

from gradgate.oracle.ops.embedding import embedding_backward, embedding_forward
from gradgate.oracle.ops.linear import frozen_linear_backward, linear_backward, linear_forward
from gradgate.oracle.ops.lora import lora_backward, lora_forward
from gradgate.oracle.ops.rms_norm import (
    frozen_rms_norm_backward,
    rms_norm_backward,
    rms_norm_forward,
)
from gradgate.oracle.ops.shapes import sum_like
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.lora import PROJECTIONS, adapter_names
from gradgate.oracle.spec.parameters import token_rows, trained_tokens
from gradgate.oracle.spec.transformer import EMBEDDING, TransformerConfig


@dataclass(frozen=True)
class Modules:
    """A backward returns dx, and adds the gradients of what is trainable to `grads`."""

    config: TransformerConfig
    weights: Weights
    grads: Grads = field(default_factory=dict)
    prefix: str = ""

    @property
    def layers(self) -> list["Modules"]:
        """Each layer's own modules. They all add to the same `grads`."""
        return [replace(self, prefix=prefix) for prefix in self.config.layer_prefixes]

    def embed(self, ids: Array) -> Array:
        return embedding_forward(ids, self.weights[EMBEDDING])

    def embed_backward(self, dy: Array, ids: Array) -> None:
        if self.config.trains_base:
            self._add(EMBEDDING, embedding_backward(dy, ids, self.config.vocab_size))
        elif rows := token_rows(self.config).get(EMBEDDING):
            dtable = embedding_backward(dy, ids, self.config.vocab_size)
            self._add(rows, dtable[trained_tokens(self.config)])

    def norm(self, name: str, x: Array) -> Array:
        weight = f"{self.prefix}{name}.weight"
        return rms_norm_forward(x, self.weights[weight], self.config.norm_eps)

    def norm_backward(self, name: str, dy: Array, x: Array) -> Array:
        weight, eps = f"{self.prefix}{name}.weight", self.config.norm_eps
        if not self.config.trains_base:
            return frozen_rms_norm_backward(dy, x, self.weights[weight], eps)
        dx, dweight = rms_norm_backward(dy, x, self.weights[weight], eps)
        self._add(weight, dweight)
        return dx

    def project(self, name: str, x: Array) -> Array:
        """One of a layer's seven matrices, with its bias and its adapter if it has them."""
        module, lora = self.prefix + PROJECTIONS[name], self.config.lora
        y = linear_forward(x, self.weights[f"{module}.weight"])
        if self._has_bias(name):
            y += self.weights[f"{module}.bias"]
        if lora and name in lora.targets:
            a, b = adapter_names(module)
            y += lora_forward(x, self.weights[a], self.weights[b], lora.scale)
        return y

    def project_backward(self, name: str, dy: Array, x: Array) -> Array:
        module, lora = self.prefix + PROJECTIONS[name], self.config.lora
        dx = self._linear_backward(f"{module}.weight", dy, x)
        if self._has_bias(name) and self.config.trains_base:
            self._add(f"{module}.bias", sum_like(dy, self.weights[f"{module}.bias"]))
        if lora and name in lora.targets:
            a, b = adapter_names(module)
            dadapted, da, db = lora_backward(dy, x, self.weights[a], self.weights[b], lora.scale)
            self._add(a, da)
            self._add(b, db)
            dx += dadapted
        return dx

    def head(self, x: Array) -> Array:
        """x (..., C) -> logits (..., V)."""
        return linear_forward(x, self.weights[self.config.head])

    def head_backward(self, dlogits: Array, x: Array) -> Array:
        if rows := token_rows(self.config).get(self.config.head):
            selected = dlogits[..., trained_tokens(self.config)]
            self._add(rows, linear_backward(selected, x, self.weights[rows])[1])
        return self._linear_backward(self.config.head, dlogits, x)

    def _linear_backward(self, weight: str, dy: Array, x: Array) -> Array:
        if not self.config.trains_base:
            return frozen_linear_backward(dy, self.weights[weight])
        dx, dweight = linear_backward(dy, x, self.weights[weight])
        self._add(weight, dweight)
        return dx

    def _has_bias(self, projection: str) -> bool:
        return self.config.qkv_bias and projection in ("q", "k", "v")

    def _add(self, name: str, grad: Array) -> None:
        """A tied embedding is the head too, and collects the gradients of both uses."""
        self.grads[name] = self.grads[name] + grad if name in self.grads else grad
