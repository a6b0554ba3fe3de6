"""Temporary: these names have moved, and this file goes once their importers have followed."""

from gradgate.parity.gate.cases.ops import Runnable
from gradgate.parity.ops import matmul, nf4_matmul


class ProductCase(Runnable, matmul.MatmulCase):
    pass


class PackedCase(Runnable, nf4_matmul.Nf4MatmulCase):
    pass
