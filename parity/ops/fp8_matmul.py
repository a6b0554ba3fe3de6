"""Checks of the plain matmuls on FP8, which are replayed on the codes that they received."""

from dataclasses import dataclass, replace
from functools import partial

from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import fp8_matmul as gpu
from gradgate.gpu.ops.fp8 import fp8_quantize
from gradgate.gpu.ops.hopper_matmul import Factors
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.fp8 import BLOCK, Fp8
from gradgate.parity.samples import HUGE, spread, uniform
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, added, reference
from gradgate.parity.spec.rounding import Rounding, exact
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Far, Inputs, Maker, OpSubject, Uploads
from gradgate.parity.spec.tensor_cores import fp8_product

FACTOR_AXES = {"a": "S _", "b": "S _", "a_scales": "_ S", "b_scales": "_ S"}

AXIS_NAMES = {"*": ("tokens", "channel")}


@reference(FACTOR_AXES | {"*": "S S"}, rounds_little=True)
def fp8_matmul(
    a: Array,
    b: Array,
    a_scales: Array,
    b_scales: Array,
    add: Array | None,
    rounding: Rounding = exact,
) -> Expected:
    return {"out": added(add, fp8_product(Fp8(a, a_scales), Fp8(b, b_scales), rounding))}


def quantized(p: Program, a: Tensor, b: Tensor, transposed: bool = True) -> Factors:
    """The factors of a bᵀ in FP8, or of a b."""
    right = fp8_quantize(p, b, "tiles" if transposed else None, not transposed)
    left = fp8_quantize(p, a, "blocks").matrix
    return Factors.of(left, right.matrix if transposed else right.transpose)


def uneven(rng: Generator, rows: int, columns: int, size: float = 1) -> Array:
    """A matrix whose rows and tiles differ in size, so that a misplaced scale shows."""
    tiles = uniform(rng, (rows // BLOCK + 1, columns // BLOCK + 1), 0.3, 1)
    sizes = tiles.repeat(BLOCK, 0).repeat(BLOCK, 1)[:rows, :columns]
    return spread(rng, (rows, columns), size) * sizes * uniform(rng, (rows, 1), 0.5, 1)


@dataclass(frozen=True)
class Fp8MatmulCase(OpCase):
    """a (T,k) bᵀ (k,n) into each type, with and without a term to add, which may be in place."""

    n: int = 264
    k: int = 200

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        a = self.upload(p, uneven(rng, self.T, self.k, self.magnitude))
        b = p.runtime.tensor(uneven(rng, self.n, self.k, self.magnitude), p.real)
        factors, add = quantized(p, a, b), spread(rng, (self.T, self.n), self.magnitude**2)
        gpu.fp8_matmul(p, *factors, add=self.upload(p, add))
        grad = gpu.fp8_matmul(p, *factors, out=p.empty(self.T, self.n, dtype=FLOAT32))
        gpu.fp8_matmul(p, *factors, add=grad, out=grad)


class Fp8Matmul(OpSubject):
    fp8, hopper, far = True, "also", Far(processors=2**27)

    def strategy(self, draw: Draw) -> Inputs:
        m, n, k = draw.size(300, 16, BLOCK), draw.size(300, 8, BLOCK), draw.size(400, BLOCK)
        if draw.one_in(4):  # on Hopper, the sum is split
            m, n, k = draw.size(40), draw.size(40, step=8), 3000 + draw.size(400, BLOCK)
        n += -n % 8 * draw.choice((0, 1, 1))
        x = {"a": draw.values(m, k), "b": draw.values(n, k), "to_gradient": draw.one_in(2)}
        return x | ({"add": draw.values(m, n)} if draw.one_in(2) else {})

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {"a": make.rows(C), "b": make.fixed(C, C), "add": make.rows(C)}
        return [x | {"to_gradient": wide} for wide in (False, True)]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        factors = quantized(p, a := up.real("a"), b := up.real("b"))
        if x["to_gradient"]:
            add = up.float32("add")
            gpu.fp8_matmul(p, *factors, add, add or p.empty(a.shape[0], b.shape[0], dtype=FLOAT32))
        else:
            gpu.fp8_matmul(p, *factors, up.real("add"))


_PORTABLE = Fp8MatmulCase("fp8-products", B=1, T=131, n=133, k=300, hopper=False, fp8=True)
_HOPPER = Fp8MatmulCase("hopper-fp8-products", B=1, T=259, hopper=True, fp8=True)
CASES = [
    _PORTABLE,
    replace(_PORTABLE, name="fp8-products-huge", T=9, magnitude=HUGE),
    _HOPPER,
    replace(_HOPPER, name="hopper-fp8-split", T=9, n=136, k=1900, processors=6, magnitude=HUGE),
]
SUBJECTS = {"fp8-matmul": Fp8Matmul()}

portable = partial(Bug.of, file="kernels/fp8_matmul.cu", case="fp8-products", op="fp8_matmul")
hopper = partial(Bug.of, file="kernels/hopper_fp8_matmul.cu", case="hopper-fp8-products",
                 op="fp8_matmul")  # fmt: skip
BUGS = [
    portable("fp8-product-barrier", Kind.BARRIER, "__syncthreads();", ""),
    portable("fp8-product-first-scales", Kind.INDEX, "a_scales[block * m + ", "a_scales["),
    hopper("fp8-product-one-tile-scale", Kind.INDEX, ".b[half]", ".b[0]"),
    hopper("fp8-product-always-overwrites", Kind.OVERWRITE, "m, n, accumulate);", "m, n, false);"),
    hopper("fp8-product-loses-a-part", Kind.TERM, "int part = 0", "int part = 1",
           file="kernels/sum_parts.cu", case="hopper-fp8-split"),
]  # fmt: skip
