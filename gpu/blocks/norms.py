"""RMSNorm and LayerNorm with their weights."""

from collections.abc import Sequence

from gradgate.gpu.blocks.base import Kept
from gradgate.gpu.linear.projection import Projection
from gradgate.gpu.ops.cached_shift import cached_shift
from gradgate.gpu.ops.carried_state import NO_CARRY
from gradgate.gpu.ops.fp8 import Forms
from gradgate.gpu.ops.norm_shift import norm_shift_backward, norm_shift_forward
from gradgate.gpu.ops.rms_norm import CHANNELS, MAX_WIDTH, rms_norm_backward, rms_norm_forward
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.gpu.weights.scope import Scope, Vectors
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import LayerNorm, Norm, RmsNorm


class RmsNormBlock:
    def __init__(self, scope: Scope, spec: RmsNorm) -> None:
        self._scope, self._name, self._spec = scope, f"{spec.module}.weight", spec
        self._weight = scope.vector(self._name)

    def forward(self, x: Tensor, add: Tensor | None = None, forms: Forms = Forms.VALUES) -> Tensor:
        self.keep(x)
        spec = self._spec
        return rms_norm_forward(self._scope.p, x, self._weight, spec.eps, spec.offset, add, forms)

    def forward_to(self, reader: Projection, x: Tensor) -> Tensor:
        """The norm, for only this projection to read."""
        return self.forward(x, forms=reader.input_forms)

    def keep(self, x: Tensor) -> None:
        """Take the input that the backward needs, without computing the result."""
        self._x = x

    def backward(
        self,
        dy: Tensor,
        dresidual: Tensor | None = None,
        y: Tensor | None = None,
        y_forms: Forms = Forms.VALUES,
    ) -> Tensor:
        """Return dx + dresidual, and recompute the forward's output into `y` if it is given."""
        s, x, dweight = self._scope, self._x, self._scope.grad(self._name)
        return rms_norm_backward(
            s.p,
            dy,
            dresidual,
            x,
            self._weight,
            self._spec.eps,
            dweight,
            s.accumulate,
            y,
            self._spec.offset,
            Forms.BOTH if s.fp8 else Forms.VALUES,  # as a rule, a projection reads it next
            y_forms,
        )

    def backward_from(self, reader: Projection, dprojected: Tensor, dresidual: Tensor) -> Tensor:
        """Backpropagate through the projection that read this norm's output, then the norm."""
        y = self._scope.p.empty(*self._x.shape)
        dx = self.backward(
            reader.backward(dprojected, x=None), dresidual, y, reader.weight_grad_forms
        )
        reader.weight_grads(y)
        return dx


class LayerNormBlock:
    """LayerNorm fused with the token shifts that follow it, one for each of the `mixes`."""

    def __init__(self, scope: Scope, spec: Norm | None, mixes: Sequence[str] = ()) -> None:
        if not isinstance(spec, LayerNorm):
            raise GradgateError("The kernels shift tokens only after a LayerNorm.")
        self._scope, self._carried = scope, scope.carried.get(spec.module, NO_CARRY)
        self._vectors = Vectors(scope, [f"{spec.module}.weight", f"{spec.module}.bias", *mixes])
        self._last = scope.cache and scope.cache.tensors.get(spec.module)

    @staticmethod
    def states(spec: LayerNorm) -> Kept:
        """What a decoder keeps for the shifts: the last normed token."""
        return {spec.module: ((spec.width,), FLOAT32)}

    def forward(self, x: Tensor) -> Tensor:
        self._y = self.shifted(x)[0]
        return self._y

    def forward_to(self, reader: Projection, x: Tensor) -> Tensor:
        return self.forward(x)

    def shifted(self, x: Tensor) -> Tensor:
        """Normalise and shift x -> a stack with one output for each shift."""
        s, vectors, self._x = self._scope, self._vectors.values, x
        if s.cache and self._last:
            return cached_shift(s.p, x, s.cache.places, vectors, self._last)
        y, self._stats = norm_shift_forward(s.p, x, s.positions, vectors, self._carried)
        return y

    def backward(self, dy: Tensor, dresidual: Tensor | None = None) -> Tensor:
        s, vectors = self._scope, self._vectors
        return norm_shift_backward(
            s.p,
            dy.reshape(-1, *self._x.shape),
            dresidual,
            self._x,
            s.positions,
            vectors.values,
            self._stats,
            vectors.grad,
            s.accumulate,
            self._carried,
        )

    def backward_from(self, reader: Projection, dprojected: Tensor, dresidual: Tensor) -> Tensor:
        return self.backward(reader.backward(dprojected, self._y), dresidual)


class NoNorm:
    """Stands in for the norm of a mixer that reads the residual stream itself."""

    def forward_to(self, reader: Projection, x: Tensor) -> Tensor:
        self._x = x
        return x

    def backward_from(self, reader: Projection, dprojected: Tensor, dresidual: Tensor) -> Tensor:
        return reader.backward(dprojected, self._x, add=dresidual)


def norm_before(scope: Scope, spec: Norm | None) -> RmsNormBlock | LayerNormBlock | NoNorm:
    return norm_block(scope, spec) if spec else NoNorm()


def norm_block(scope: Scope, spec: Norm) -> RmsNormBlock | LayerNormBlock:
    return RmsNormBlock(scope, spec) if isinstance(spec, RmsNorm) else LayerNormBlock(scope, spec)


def check_width(spec: Norm) -> None:
    if isinstance(spec, RmsNorm) and (spec.width > MAX_WIDTH or spec.width % CHANNELS):
        raise GradgateError(
            f"The kernels take widths that are multiples of {CHANNELS} up to {MAX_WIDTH}, not "
            f"{spec.width}; the cpu back end takes any."
        )
