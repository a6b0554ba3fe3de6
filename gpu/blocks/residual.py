"""A layer: blocks that each add to the residual stream."""

from gradgate.gpu.blocks import BLOCKS
from gradgate.gpu.blocks.base import Shared
from gradgate.gpu.blocks.norms import RmsNormBlock
from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.scale import scale
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.layers import Layer, Sublayer


def scaled(p: Program, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else scale(p, x, factor)


class Residual:
    """x + factor · post_norm(block(x))."""

    def __init__(self, scope: Scope, spec: Sublayer, factor: float, shared: Shared) -> None:
        self._p, self._factor = scope.p, factor
        self.block = BLOCKS[type(spec.mixer)](scope, spec.norm, spec.mixer, shared)
        self._post_norm = spec.post_norm and RmsNormBlock(scope, spec.post_norm)

    def forward(self, x: Tensor) -> Tensor:
        self.x, output, add = x, self.block.output, x if self._factor == 1 else None
        hidden, norm = self.block.hidden(x), self._post_norm
        y = norm.forward(output.forward(hidden), add) if norm else output.forward(hidden, add)
        return y if add else scale(self._p, y, self._factor, add=x)

    def recompute(self, x: Tensor) -> None:
        """Run again as much of the forward as the backward needs."""
        if self._post_norm:
            self._post_norm.keep(self.block.output.forward(self.block.hidden(x)))
        else:
            self.block.recompute(x)

    def backward(self, dx: Tensor) -> Tensor:
        dy = scaled(self._p, dx, self._factor)
        return self.block.backward(self._post_norm.backward(dy) if self._post_norm else dy, dx)


class ResidualLayer:
    """A layer's sublayers. To be recomputed, they form runs that each start from a kept input."""

    def __init__(self, scope: Scope, spec: Layer, shared: Shared) -> None:
        self._p, self._name = scope.p, spec.prefix.removesuffix(".")
        self._gain = scope.vector(spec.gain) if spec.gain else None
        self._runs: list[list[Residual]] = []
        for sublayer in spec.sublayers:
            residual = Residual(scope, sublayer, spec.residual_scale, shared)
            if residual.block.keeps_input or not self._runs:
                self._runs.append([])
            self._runs[-1].append(residual)

    def forward(self, x: Tensor) -> Tensor:
        self._p.layer = self._name
        for run in self._runs:
            for residual in run:
                x = residual.forward(x)
        return self._with_gain(x)

    def backward(self, dx: Tensor, recompute: bool) -> Tensor:
        self._p.layer = self._name
        dx = self._with_gain(dx)
        for run in reversed(self._runs):
            if recompute:
                x = run[0].x
                for residual in run[:-1]:
                    x = residual.forward(x)
                run[-1].recompute(x)
            for residual in reversed(run):
                dx = residual.backward(dx)
        return dx

    def _with_gain(self, x: Tensor) -> Tensor:
        return scale(self._p, x, 1.0, gain=self._gain) if self._gain else x
