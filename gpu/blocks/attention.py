"""Causal self-attention: dense, in a window, MoBA, or for generation from a key/value cache."""

from collections.abc import Iterable, Sequence

from gradgate.gpu.blocks.base import Block, Kept, Shared
from gradgate.gpu.blocks.heads import HeadMover
from gradgate.gpu.blocks.norms import norm_before
from gradgate.gpu.blocks.rotary import Rotary, check_rotary
from gradgate.gpu.cache import Cache
from gradgate.gpu.linear.projection import Projection, joined_names
from gradgate.gpu.ops.attention import HEAD_SIZES, Heads, attention_backward, attention_forward
from gradgate.gpu.ops.cached_attention import PAGE, Paged, cache_append, cached_attention
from gradgate.gpu.ops.cached_moba import cached_moba_means, cached_moba_select, means_per_page
from gradgate.gpu.ops.moba import attention_pattern
from gradgate.gpu.ops.swiglu import swiglu_forward
from gradgate.gpu.tensor import FLOAT32, DType, Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import Attention, Norm

MEANS = ".means"  # ends the name of the mean keys of MoBA's blocks


class AttentionBlock(Block):
    """The kernels take rows of q, k and v. A projection that gives other rows is rearranged."""

    def __init__(self, scope: Scope, norm: Norm | None, spec: Attention, shared: Shared) -> None:
        self._scope, self._spec, self._shared = scope, spec, shared
        self._heads, self._mover = (
            Heads(spec.head_size, spec.group),
            HeadMover(scope.p, shared, spec.head_size),
        )
        self._q, self._kv = range(spec.heads), range(spec.heads, spec.heads + 2 * spec.kv_heads)
        self._places = [*spec.places.q, *spec.places.k, *spec.places.v]
        self._is_plain = self._places == [*self._q, *self._kv]
        self._norm = norm_before(scope, norm)
        self._project = Projection(scope, *spec.inputs)
        self._rotary = spec.rope and Rotary(scope, spec, spec.rope, shared)
        self.output = Projection(scope, spec.o)

    @staticmethod
    def neighbours(spec: Attention) -> Iterable[Sequence[str]]:
        if spec.head_size not in HEAD_SIZES:
            raise GradgateError(
                f"The kernels take head sizes {', '.join(map(str, HEAD_SIZES))}, not "
                f"{spec.head_size}; the cpu back end takes any."
            )
        check_rotary(spec)
        return joined_names(*spec.inputs)

    @staticmethod
    def page(spec: Attention, real: DType) -> Kept:
        """What a decoder keeps for each page of tokens."""
        G, N = spec.kv_heads, spec.head_size
        kept: Kept = {} if spec.kv_from else {spec.o.module: ((2 * G, PAGE, N), real)}
        if spec.top_k:
            kept[spec.o.module + MEANS] = (means_per_page(spec.chunk), G, N), FLOAT32
        return kept

    def hidden(self, x: Tensor) -> Tensor:
        spec, take = self._spec, self._mover.take
        qkv = raw = self._project.forward(self._norm.forward_to(self._project, x))
        if not self._is_plain:
            borrowed = [(self._shared.qkv[spec.kv_from], self._kv)] if spec.kv_from else []
            qkv = take((raw, self._places), *borrowed)
        self._qkv = self._shared.qkv[spec] = self._rotary.forward(qkv) if self._rotary else qkv
        y = self._attend()
        if not spec.gated:
            return y
        self._gate_and_y = take((raw, spec.places.gate), y)
        return swiglu_forward(self._scope.p, self._gate_and_y, "sigmoid")

    def backward(self, dy: Tensor, dresidual: Tensor) -> Tensor:
        p, spec, H, dgate = self._scope.p, self._spec, self._spec.heads, []
        if spec.gated:
            self.output.backward_swiglu(dy, self._gate_and_y, "sigmoid")
            dheads = self._mover.take((self._gate_and_y, range(H, 2 * H)))
            dgate.append((self._gate_and_y, spec.places.gate))
        else:
            dheads = self.output.backward(dy, self._attended.y)
        dqkv = attention_backward(p, dheads, self._qkv, self._pattern, self._attended, self._heads)
        dqkv = self._with_borrowers(dqkv)
        dqkv = self._rotary.backward(dqkv) if self._rotary else dqkv
        draw = dqkv if self._is_plain else self._mover.place((dqkv, self._places), *dgate)
        return self._norm.backward_from(self._project, draw, dresidual)

    def _attend(self) -> Tensor:
        p, positions, spec, qkv = self._scope.p, self._scope.positions, self._spec, self._qkv
        if (cache := self._scope.cache) and (y := self._through_cache(cache)):
            return y
        mask = spec.chunk, spec.top_k, spec.window
        self._pattern = attention_pattern(p, qkv, positions, *mask, spec.head_size)
        self._attended = attention_forward(p, qkv, self._pattern, self._heads)
        return self._attended.y

    def _through_cache(self, cache: Cache) -> Tensor | None:
        """Cache the keys and values. Unless they are the sequences' first, attend to the cache."""
        p, spec, qkv, places = self._scope.p, self._spec, self._qkv, cache.places
        owner, means = spec.kv_from or spec, cache.tensors.get(spec.o.module + MEANS)
        paged = Paged(cache.tensors[owner.o.module], cache.tables[owner.window])
        if spec is owner:
            cache_append(p, qkv, places, paged, self._heads)
        if means:
            cached_moba_means(p, places, paged, means, spec.chunk)
        if cache.stage == "first":
            return None
        blocks = spec.chunk, spec.top_k
        selected = means and cached_moba_select(p, qkv, places, paged.table, means, *blocks)
        return cached_attention(
            p, qkv, places, paged, self._heads, spec.window, selected, spec.chunk
        )

    def _with_borrowers(self, dqkv: Tensor) -> Tensor:
        """Add the later layers' gradients of the same k and v, and pass the sum on."""
        owner, gathered = self._spec.kv_from or self._spec, self._shared.dkv
        if dkv := gathered.pop(owner, None):
            dqkv = self._mover.place((dqkv, [*self._q, *self._kv]), (dkv, self._kv))
        if self._spec.kv_from:
            gathered[owner] = self._mover.take((dqkv, self._kv))
        return dqkv
