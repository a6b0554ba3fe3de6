"""The replay of a model's ops, whose inputs no case has chosen."""

from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import Precision
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check, to_bfloat16
from gradgate.parity.gate.conditioning import BFLOAT16_BITS, rounding_to
from gradgate.parity.gate.replay import Replay, Verdict
from gradgate.parity.gate.snapshot import Snapshot, evaluate, judge
from gradgate.parity.spec.reference import Expected


class ModelReplay(Replay):
    """A replay that fails no result on one rounding of the oracle alone.

    The norm after WKV or the delta rule is nearly singular at a document's first tokens. There one
    rounding can decide a result's error, and the rounded oracle's may by luck be small.
    """

    def _compare(
        self, snapshot: Snapshot, rounded: Future[Expected] | None, precision: Precision
    ) -> Verdict:
        failing, checks = super()._compare(snapshot, rounded, precision)
        if failing and rounded:
            redrawn = self._redrawn(snapshot, checks)
            checks = [redrawn.get(check.name, check) for check in checks]
        return None if all(check.passed for check in checks) else snapshot, checks

    def _redrawn(self, snapshot: Snapshot, checks: list[Check]) -> dict[str, Check]:
        """Those of the failed checks that pass with the bound from several roundings."""
        doubted = {x.name: x for x in checks if not x.passed and x.error < bounds.ROUNDED_CEILING}
        if not doubted:
            return {}
        exact, drawn, passed = evaluate(snapshot), list[dict[str, float]](), {}
        for draws in bounds.DRAWS:
            while doubted and len(drawn) < draws:
                drawn.append(self._bounds(snapshot, exact, draw=len(drawn)))
            for name, check in list(doubted.items()):
                bound = bounds.redrawn_op_bound([own[name] for own in drawn])
                if check.error < bound:
                    passed[name] = replace(doubted.pop(name), bound=bound, error_map=None)
                elif check.error > bounds.NEAR_MISS * bound:
                    del doubted[name]
        return passed

    def _bounds(self, snapshot: Snapshot, exact: Expected, draw: int) -> dict[str, float]:
        def rounding(x: Array) -> Array:
            """What bfloat16 holds exactly is not moved to the shifted grid."""
            return np.where(to_bfloat16(x) == x, x, rounding_to(BFLOAT16_BITS, draw)(x))

        rounded = evaluate(snapshot, rounding=rounding)
        return {x.name: x.bound for x in judge(snapshot, exact, rounded, self._zeros)}
