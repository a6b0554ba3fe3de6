"""Temporary: these names have moved, and this file goes once their importers have followed."""

from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.config import Precision
from gradgate.parity.gate.cases.single_ops import Replayed
from gradgate.parity.ops import attention, cross_entropy, wkv
from gradgate.parity.report.results import CaseResult
from gradgate.parity.spec.case import OpCase


class Runnable(OpCase):
    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        return Replayed(self).run(runtime, precision, seed)


class WkvCase(Runnable, wkv.WkvCase):
    pass


class AttentionCase(Runnable, attention.AttentionCase):
    pass


class LossCase(Runnable, cross_entropy.LossCase):
    pass
