"""What lies between attention's projection and attention itself: biases, norms and RoPE."""

from gradgate.gpu.blocks.base import Shared
from gradgate.gpu.blocks.heads import HeadMover
from gradgate.gpu.blocks.norms import RmsNormBlock, check_width
from gradgate.gpu.ops.attention import Heads
from gradgate.gpu.ops.rope_table import rope_table
from gradgate.gpu.ops.rotary import (
    HeadGradients,
    HeadVectors,
    RotaryOptions,
    geometry,
    rotary_backward,
    rotary_forward,
)
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import Attention
from gradgate.oracle.spec.rope import Rope


def check_rotary(spec: Attention) -> None:
    biases, N = {linear.bias for linear in spec.inputs}, spec.head_size
    is_plain = not (spec.gated or spec.keys_are_values or spec.kv_from)
    if (
        len(biases) > 1
        or any(biases) + bool(spec.qk_norms) > bool(spec.rope)
        or (any(biases) and not is_plain)
    ):
        raise GradgateError(
            "The kernels take biases on all of q, k and v, or norms on q and k, and either "
            "only with RoPE; the cpu back end takes any."
        )
    if spec.rope and geometry(N, spec.rope.rotated(N) // 2)[1] > 32:
        raise GradgateError(
            f"The kernels cannot rotate {spec.rope.rotated(N)} of a head's {N} channels; the cpu "
            "back end can."
        )
    for norm in spec.qk_norms:
        check_width(norm)


class Rotary:
    """The biases or the norms of each head, and then RoPE, in one kernel.

    Norms across all heads of q and of k run before it, each by itself.
    """

    def __init__(self, scope: Scope, spec: Attention, rope: Rope, shared: Shared) -> None:
        N, H, G, norms = spec.head_size, spec.heads, spec.kv_heads, spec.qk_norms
        self._scope, self._mover, self._wide = scope, HeadMover(scope.p, shared, N), []
        self._parts = range(H), range(H, H + G), range(H + G, H + 2 * G)
        if norms and norms[0].width != N:
            self._wide, norms = [RmsNormBlock(scope, norm) for norm in norms], ()
        biases = [f"{x.module}.bias" for x in spec.inputs if x.bias]
        self._names, self._keeps_raw = (
            [biases, *([f"{x.module}.weight"] for x in norms)],
            bool(norms),
        )
        vectors = HeadVectors(*(scope.vector(*names) if names else None for names in self._names))
        eps, offset = (norms[0].eps, norms[0].offset) if norms else (0.0, 0.0)

        def table(queries: bool) -> Tensor:
            own = (
                rope.for_length(scope.cache.length) if scope.cache and scope.cache.length else rope
            )
            if (own, N, queries) not in shared.rope_tables:
                shared.rope_tables[own, N, queries] = rope_table(
                    scope.p, scope.positions, own, N, queries
                )
            return shared.rope_tables[own, N, queries]

        self._arguments = table(queries=False), vectors, Heads(N, spec.group), eps
        q_table = table(queries=True) if rope.query_growth else None
        self._options = RotaryOptions(offset, spec.v_norm, bool(spec.kv_from), q_table)

    def forward(self, raw: Tensor) -> Tensor:
        if self._wide:
            normed = (x.forward(self._mover.take((raw, own))) for x, own in self._norms_and_heads())
            raw = self._mover.take(*normed, (raw, self._parts[-1]))
        self._raw = raw if self._keeps_raw else None
        return rotary_forward(self._scope.p, raw, *self._arguments, self._options)

    def backward(self, dqkv: Tensor) -> Tensor:
        """Return the gradient of the forward's input. `dqkv` is overwritten."""
        s = self._scope
        grads = HeadGradients(*(s.grad(*names) if names else None for names in self._names))
        rotary_backward(s.p, dqkv, self._raw, *self._arguments, grads, s.accumulate, self._options)
        if not self._wide:
            return dqkv
        draw = (x.backward(self._mover.take((dqkv, own))) for x, own in self._norms_and_heads())
        return self._mover.take(*draw, (dqkv, self._parts[-1]))

    def _norms_and_heads(self) -> list[tuple[RmsNormBlock, range]]:
        return list(zip(self._wide, self._parts, strict=False))
