"""Gated DeltaNet: a short convolution, the gated delta rule, and a gated norm."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_

from gradgate.gpu.blocks.base import Block, Kept, Shared
from gradgate.gpu.blocks.norms import RmsNormBlock
from gradgate.gpu.cache import SHUT, Cache
from gradgate.gpu.linear.projection import Projection, joined_names
from gradgate.gpu.ops.delta_gates import delta_gates_backward, delta_gates_forward
from gradgate.gpu.ops.delta_rule import (
    HEAD_SIZES,
    DeltaHeads,
    DeltaSaved,
    delta_rule_backward,
    delta_rule_forward,
)
from gradgate.gpu.ops.delta_step import delta_step
from gradgate.gpu.ops.gated_norm import gated_norm_backward, gated_norm_forward
from gradgate.gpu.ops.short_conv import (
    TAPS,
    short_conv_backward,
    short_conv_cached,
    short_conv_forward,
)
from gradgate.gpu.tensor import FLOAT32, DType, Tensor
from gradgate.gpu.weights.scope import Scope, Vectors
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import DeltaNet, Norm, RmsNorm


class DeltaNetBlock(Block):
    def __init__(self, scope: Scope, norm: Norm | None, spec: DeltaNet, shared: Shared) -> None:
        if not isinstance(norm, RmsNorm):
            raise GradgateError("The kernels take Gated DeltaNet only after an RMSNorm.")
        self._scope, self._spec, self._norm = scope, spec, RmsNormBlock(scope, norm)
        self._heads = DeltaHeads(spec.key_size, spec.heads // spec.key_heads)
        self._decay, self._gated_norm = Vectors(scope, spec.decay), f"{spec.norm.module}.weight"
        groups = [spec.z], [spec.b, spec.a], [spec.qkv]  # as the backward gets their gradients
        self._projections = [Projection(scope, *linears) for linears in groups]
        self.output = Projection(scope, spec.o)

    @staticmethod
    def neighbours(spec: DeltaNet) -> Iterable[Sequence[str]]:
        if (
            spec.key_size != spec.value_size
            or spec.key_size not in HEAD_SIZES
            or spec.taps not in TAPS
        ):
            raise GradgateError(
                f"The kernels take Gated DeltaNet with keys and values of one size among "
                f"{HEAD_SIZES} and a convolution among {TAPS}, not {spec.key_size}, "
                f"{spec.value_size} and {spec.taps}; the cpu back end takes any."
            )
        return spec.decay, *joined_names(spec.b, spec.a)

    @staticmethod
    def states(norm: Norm, spec: DeltaNet, real: DType) -> Kept:
        return {
            spec.conv: ((spec.taps - 1, spec.qkv.outputs), real),
            spec.prefix: ((spec.heads, spec.value_size, spec.key_size), FLOAT32),
        }

    def hidden(self, x: Tensor) -> Tensor:
        s = self._scope
        forms = reduce(or_, (projection.input_forms for projection in self._projections))
        normed = self._norm.forward(x, forms=forms)
        z, self._ba, raw = (projection.forward(normed) for projection in self._projections)
        y = self._decode(s.cache, raw) if s.cache else self._mix(raw)
        self._gating = y, z, s.vector(self._gated_norm), self._spec.norm.eps
        return gated_norm_forward(s.p, *self._gating)

    def backward(self, dy: Tensor, dresidual: Tensor) -> Tensor:
        s, decay, dout = self._scope, self._decay, self.output.backward(dy, x=None)
        dread, dz, out = gated_norm_backward(
            s.p, dout, *self._gating, s.grad(self._gated_norm), s.accumulate
        )
        self.output.weight_grads(out)
        dq, dk, dbeta, dg = delta_rule_backward(s.p, dread, *self._rule, self._saved)
        dba = delta_gates_backward(s.p, dbeta, dg, self._ba, decay.values, decay.grad, s.accumulate)
        dweight = s.grad(self._spec.conv)
        draw = short_conv_backward(s.p, dq, dk, self._saved.dv, *self._conv, dweight, s.accumulate)

        dnormed, normed = None, s.p.empty(*dresidual.shape)
        for projection, dprojected in zip(self._projections, (dz, dba, draw), strict=True):
            dnormed = projection.backward(dprojected, x=None, add=dnormed)
        assert dnormed
        dx = self._norm.backward(dnormed, dresidual, normed)
        for projection in self._projections:
            projection.weight_grads(normed)
        return dx

    def _mix(self, raw: Tensor) -> Tensor:
        s = self._scope
        self._conv = raw, s.vector(self._spec.conv), s.positions, self._heads
        qkv = short_conv_forward(s.p, *self._conv)
        gates = delta_gates_forward(s.p, self._ba, self._decay.values)
        self._rule = qkv, gates, s.positions, self._heads
        y, *saved = delta_rule_forward(s.p, *self._rule)
        self._saved = DeltaSaved(*saved)
        return y

    def _decode(self, cache: Cache, raw: Tensor) -> Tensor:
        s, p, spec, heads = self._scope, self._scope.p, self._spec, self._heads
        weight, past = s.vector(spec.conv), cache.tensors[spec.conv]
        qkv = short_conv_cached(p, raw, weight, cache.places, heads, past)
        if cache.stage == "step":
            gates = delta_gates_forward(p, self._ba, self._decay.values)
            return delta_step(p, qkv, gates, cache.places, cache.tensors[spec.prefix], heads)
        cache.fill_padding(p, self._ba, SHUT)
        gates = delta_gates_forward(p, self._ba, self._decay.values)
        carried = cache.carried(p, spec.prefix)
        y = delta_rule_forward(p, qkv, gates, s.positions, heads, carried).y
        cache.keep(p, spec.prefix, carried)
        return y
