"""Causal self-attention: dense, MoBA, or for generation from a key/value cache."""

from collections.abc import Iterable, Sequence

from gradgate.gpu.blocks.base import Block, Shared
from gradgate.gpu.blocks.norms import norm_block
from gradgate.gpu.linear.projection import Projection, joined_names
from gradgate.gpu.ops.attention import HEAD_SIZES, Heads, attention_backward, attention_forward
from gradgate.gpu.ops.cached_attention import cache_append, cached_attention
from gradgate.gpu.ops.moba import attention_pattern
from gradgate.gpu.ops.rope_table import rope_table
from gradgate.gpu.ops.rotary import HeadGradients, HeadVectors, rotary_backward, rotary_forward
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import (
    Attention,
    Norm,
)
from gradgate.oracle.spec.rope import Rope


class AttentionBlock(Block):
    def __init__(self, scope: Scope, norm: Norm, spec: Attention, shared: Shared) -> None:
        self._scope, self._spec, self._cache = scope, spec, shared.caches.get(spec)
        self._heads = Heads(spec.head_size, spec.group)
        self._norm = norm_block(scope, norm)
        self._project = Projection(scope, spec.q, spec.k, spec.v)
        self._rotary = spec.rope and Rotary(scope, spec, spec.rope, shared)
        self.output = Projection(scope, spec.o)

    @staticmethod
    def neighbours(spec: Attention) -> Iterable[Sequence[str]]:
        if spec.head_size not in HEAD_SIZES:
            raise GradgateError(
                f"The kernels take head sizes {', '.join(map(str, HEAD_SIZES))}, not "
                f"{spec.head_size}; the cpu back end takes any."
            )
        biases = {linear.bias for linear in (spec.q, spec.k, spec.v)}
        extras = any(biases) + bool(spec.qk_norms)
        if len(biases) > 1 or extras > bool(spec.rope):
            raise GradgateError(
                "The kernels take biases on all of q, k and v, or norms on q and k, and either "
                "only with RoPE; the cpu back end takes any."
            )
        return joined_names(spec.q, spec.k, spec.v)

    def hidden(self, x: Tensor) -> Tensor:
        p, positions, spec = self._scope.p, self._scope.positions, self._spec
        qkv = self._project.forward(self._norm.forward(x))
        self._qkv = qkv = self._rotary.forward(qkv) if self._rotary else qkv
        if self._cache:
            cache_append(p, qkv, positions, self._cache, self._heads)
            return cached_attention(p, qkv, positions, self._cache, self._heads)
        self._pattern = attention_pattern(p, qkv, positions, spec.chunk, spec.top_k)
        self._attended = attention_forward(p, qkv, self._pattern, self._heads)
        return self._attended.y

    def backward(self, dy: Tensor, dresidual: Tensor) -> Tensor:
        p, dheads = self._scope.p, self.output.backward(dy, self._attended.y)
        dqkv = attention_backward(p, dheads, self._qkv, self._pattern, self._attended, self._heads)
        if self._rotary:
            self._rotary.backward(dqkv)
        return self._norm.backward_from(self._project, dqkv, dresidual)


class Rotary:
    """The biases or the norms of q and k, and then RoPE, in one kernel."""

    def __init__(self, scope: Scope, spec: Attention, rope: Rope, shared: Shared) -> None:
        N, norms = spec.head_size, spec.qk_norms
        if (rope, N) not in shared.rope_tables:
            shared.rope_tables[rope, N] = rope_table(scope.p, scope.positions, rope, N)
        biases = [f"{x.module}.bias" for x in (spec.q, spec.k, spec.v) if x.bias]
        self._scope, self._names = scope, [biases, *([f"{x.module}.weight"] for x in norms)]
        vectors = HeadVectors(*(scope.vector(*names) if names else None for names in self._names))
        eps, self._keeps_raw = norms[0].eps if norms else 0.0, bool(norms)
        self._arguments = shared.rope_tables[rope, N], vectors, Heads(N, spec.group), eps

    def forward(self, raw: Tensor) -> Tensor:
        self._raw = raw if self._keeps_raw else None
        return rotary_forward(self._scope.p, raw, *self._arguments)

    def backward(self, dqkv: Tensor) -> None:
        """Turn `dqkv` in place into the gradient of the forward's input."""
        s = self._scope
        gradients = HeadGradients(*(s.grad(*names) if names else None for names in self._names))
        rotary_backward(s.p, dqkv, self._raw, *self._arguments, gradients, s.accumulate)
