"""Embedding, norms, linears and head. Only they know of biases, adapters and frozen weights."""

from collections.abc import Callable, Sequence

import numpy as np

from gradgate.oracle.ops.dropout import dropout_backward, dropout_forward
from gradgate.oracle.ops.embedding import embedding_backward, embedding_forward
from gradgate.oracle.ops.hooks import replaceable
from gradgate.oracle.ops.layer_norm import layer_norm_backward, layer_norm_forward
from gradgate.oracle.ops.linear import frozen_linear_backward, linear_backward, linear_forward
from gradgate.oracle.ops.lora import lora_backward, lora_forward
from gradgate.oracle.ops.rms_norm import rms_norm_backward, rms_norm_forward
from gradgate.oracle.ops.shapes import sum_like
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.dropout import Dropout
from gradgate.oracle.spec.layers import Linear, Norm, RmsNorm, TimeMix
from gradgate.oracle.spec.lora import adapter_names
from gradgate.oracle.spec.parameters import token_rows, trainable_table, trained_tokens


class Modules:
    """A model's weights. Each backward returns dx, and adds the trainable gradients to `grads`.

    With `dropout_keys` (B,T), the adapter drops some of its inputs.
    """

    def __init__(
        self, config: ModelConfig, weights: Weights, dropout_keys: Array | None = None
    ) -> None:
        self._keys = dropout_keys if config.dropout else None
        self.config, self.weights = config, dict(weights)
        self.grads: Grads = {}
        self._own: dict[str, Weights] = {}
        self.trainable = trainable_table(config)
        # An adapter's token rows replace those rows of the embedding and the head.
        self._rows, self._tokens = token_rows(config), trained_tokens(config)
        for matrix, rows in self._rows.items():
            self.weights[matrix] = weights[matrix].copy()
            self.weights[matrix][self._tokens] = weights[rows]

    def own(self, spec: TimeMix) -> Weights:
        """A time-mix's parameters but the linears, by their names without its prefix."""
        if spec.prefix not in self._own:
            self._own[spec.prefix] = {x: self.weights[spec.prefix + x] for x in spec.own_shapes}
        return self._own[spec.prefix]

    def add_grad(self, name: str, grad: Array) -> None:
        """Add to a parameter's gradient if it is trainable. A tied embedding gets two of them."""
        if name in self.trainable:
            self.grads[name] = self.grads[name] + grad if name in self.grads else grad

    def embed(self, ids: Array) -> Array:
        return embedding_forward(ids, self.weights[self.config.embedding])

    def embed_backward(self, dy: Array, ids: Array) -> None:
        name, V = self.config.embedding, self.config.vocab_size
        if name in self._rows:
            self.add_grad(self._rows[name], embedding_backward(dy, ids, V)[self._tokens])
        elif name in self.trainable:
            self.add_grad(name, embedding_backward(dy, ids, V))

    def norm(self, spec: Norm | None, x: Array) -> Array:
        if not spec:
            return x
        weight = self.weights[f"{spec.module}.weight"]
        if isinstance(spec, RmsNorm):
            return rms_norm_forward(x, spec.offset + weight, spec.eps)
        return layer_norm_forward(x, weight, self.weights[f"{spec.module}.bias"])

    def norm_backward(self, spec: Norm | None, dy: Array, x: Array) -> Array:
        if not spec:
            return dy
        weight = self.weights[f"{spec.module}.weight"]
        if isinstance(spec, RmsNorm):
            dx, dweight = rms_norm_backward(dy, x, spec.offset + weight, spec.eps)
        else:
            dx, dweight, dbias = layer_norm_backward(dy, x, weight)
            self.add_grad(f"{spec.module}.bias", dbias)
        self.add_grad(f"{spec.module}.weight", dweight)
        return dx

    def linear(self, spec: Linear, x: Array) -> Array:
        y, lora = self.matrix_forward(spec.weight, x), self.config.lora
        if spec.bias:
            y += self.weights[f"{spec.module}.bias"]
        if lora and spec.target in lora.targets:
            a, b = adapter_names(spec.module)
            x = self._dropped(dropout_forward, spec, x)
            y += lora_forward(x, self.weights[a], self.weights[b], lora.scale)
        return y

    def linear_backward(self, spec: Linear, dy: Array, x: Array) -> Array:
        dx, lora = self.matrix_backward(spec.weight, dy, x), self.config.lora
        if spec.bias:
            self.add_grad(bias := f"{spec.module}.bias", sum_like(dy, self.weights[bias]))
        if lora and spec.target in lora.targets:
            a, b = adapter_names(spec.module)
            x = self._dropped(dropout_forward, spec, x)
            dadapted, da, db = lora_backward(dy, x, self.weights[a], self.weights[b], lora.scale)
            self.add_grad(a, da)
            self.add_grad(b, db)
            dx += self._dropped(dropout_backward, spec, dadapted)
        return dx

    def _dropped(self, op: Callable[..., Array], spec: Linear, x: Array) -> Array:
        if self._keys is None:
            return x
        return op(x, self._keys, *Dropout.of(self.config.dropout, spec.module))

    def linears(self, specs: Sequence[Linear], x: Array) -> Array:
        """The results of several linears, side by side."""
        return np.concatenate([self.linear(spec, x) for spec in specs], axis=-1)

    def linears_backward(self, specs: Sequence[Linear], dy: Array, x: Array) -> Array:
        parts = np.split(dy, np.cumsum([spec.outputs for spec in specs[:-1]], dtype=int), axis=-1)
        return np.add.reduce(
            [self.linear_backward(*own, x) for own in zip(specs, parts, strict=True)]
        )

    def head(self, x: Array) -> Array:
        """x (..., C) -> logits (..., V)."""
        return self.matrix_forward(self.config.head, x)

    def head_backward(self, dlogits: Array, x: Array) -> Array:
        if rows := self._rows.get(self.config.head):
            _, drows = linear_backward(dlogits[..., self._tokens], x, self.weights[rows])
            self.add_grad(rows, drows)
        return self.matrix_backward(self.config.head, dlogits, x)

    @replaceable
    def matrix_forward(self, name: str, x: Array) -> Array:
        return linear_forward(x, self.weights[name])

    @replaceable
    def matrix_backward(self, name: str, dy: Array, x: Array) -> Array:
        if name not in self.trainable:
            return frozen_linear_backward(dy, self.weights[name])
        dx, dweight = linear_backward(dy, x, self.weights[name])
        self.add_grad(name, dweight)
        return dx
