"""One layer: attention, then SwiGLU, each behind an RMSNorm and added to the residual stream."""

from gradgate.gpu.layers import Scope
from gradgate.gpu.ops.attention import Heads, Pattern, attention_backward, attention_forward
from gradgate.gpu.ops.cached_attention import cache_append, cached_attention
from gradgate.gpu.ops.rms_norm import rms_norm_backward, rms_norm_forward
from gradgate.gpu.ops.rotary import HeadGradients, HeadVectors, rotary_backward, rotary_forward
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.transformer.projection import Projection
from gradgate.oracle.spec.lora import PROJECTIONS
from gradgate.oracle.spec.transformer import TransformerConfig


class RmsNorm:
    def __init__(self, scope: Scope, name: str, eps: float) -> None:
        self._scope, self._name, self._eps = scope, f"{name}.weight", eps
        self._weight = scope.vector(self._name)

    def forward(self, x: Tensor) -> Tensor:
        self._x = x
        return rms_norm_forward(self._scope.p, x, self._weight, self._eps)

    def backward(
        self, dy: Tensor, dresidual: Tensor | None = None, y: Tensor | None = None
    ) -> Tensor:
        s, x, dweight = self._scope, self._x, self._scope.grad(self._name)
        return rms_norm_backward(
            s.p, dy, dresidual, x, self._weight, self._eps, dweight, s.accumulate, y
        )

    def backward_from(self, reader: Projection, dprojected: Tensor, dresidual: Tensor) -> Tensor:
        """Through the projection that read this norm's output, and then through the norm."""
        y = self._scope.p.empty(*self._x.shape)
        dx = self.backward(reader.backward(dprojected), dresidual, y)
        reader.learn(y)
        return dx


class SelfAttention:
    """`table` has the rotations. With a `cache` the tokens continue its row, forward only."""

    def __init__(
        self, scope: Scope, config: TransformerConfig, table: Tensor, cache: Tensor | None
    ) -> None:
        self._scope, self._cache, self._pattern = scope, cache, Pattern(scope.positions)
        self._heads = Heads(config.head_size, config.group)
        self._norm = RmsNorm(scope, "input_layernorm", config.norm_eps)
        self._project = Projection(scope, config, "q", "k", "v")
        self._output = Projection(scope, config, "o")
        self._names = (
            [f"{PROJECTIONS[c]}.bias" for c in "qkv" if config.qkv_bias],
            *([f"self_attn.{c}_norm.weight"] if config.qk_norm else [] for c in "qk"),
        )
        vectors = HeadVectors(*(scope.vector(*names) if names else None for names in self._names))
        self._rotary = table, vectors, self._heads, config.norm_eps
        self._keeps_raw = config.qk_norm

    def forward(self, x: Tensor) -> Tensor:
        p, positions = self._scope.p, self._scope.positions
        raw = self._project.forward(self._norm.forward(x))
        self._raw = raw if self._keeps_raw else None
        self._qkv = rotary_forward(p, raw, *self._rotary)
        if self._cache:
            cache_append(p, self._qkv, positions, self._cache, self._heads)
            y = cached_attention(p, self._qkv, positions, self._cache, self._heads)
        else:
            self._attended = attention_forward(p, self._qkv, self._pattern, self._heads)
            y = self._attended.y
        return self._output.forward(y, add=x)

    def backward(self, dx: Tensor) -> Tensor:
        s, dy = self._scope, self._output.backward(dx)
        self._output.learn(self._attended.y)
        dqkv = attention_backward(s.p, dy, self._qkv, self._pattern, self._attended, self._heads)
        gradients = HeadGradients(*(s.grad(*names) if names else None for names in self._names))
        rotary_backward(s.p, dqkv, self._raw, *self._rotary, gradients, s.accumulate)
        return self._norm.backward_from(self._project, dqkv, dresidual=dx)


class FeedForward:
    def __init__(self, scope: Scope, config: TransformerConfig) -> None:
        self._norm = RmsNorm(scope, "post_attention_layernorm", config.norm_eps)
        self._widen = Projection(scope, config, "gate", "up")
        self._down = Projection(scope, config, "down")

    def keep(self, x: Tensor) -> None:
        """Runs again as much of the forward as the backward needs."""
        self._gate_up = self._widen.forward(self._norm.forward(x))

    def forward(self, x: Tensor) -> Tensor:
        self._gate_up, hidden = self._widen.forward_into_swiglu(self._norm.forward(x))
        return self._down.forward(hidden, add=x)

    def backward(self, dx: Tensor) -> Tensor:
        self._down.learn(self._down.backward_through_swiglu(dx, self._gate_up))
        return self._norm.backward_from(self._widen, self._gate_up, dresidual=dx)
