"""What the ops over [B, T, H, N] sequences share: packed documents and zero keys."""

from dataclasses import dataclass
from typing import ClassVar

from numpy.random import Generator

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.check.limits import Limits
from gradgate.parity.check.op import Case, Op
from gradgate.parity.samples import document_positions

ZERO_KEYS = "zero keys"

SHORT = 8  # with fewer tokens, awkward values or documents could leave a whole gradient near zero


@dataclass(frozen=True)
class SequenceOp(Op):
    documents: bool = False

    least: ClassVar = {"B": 1, "T": 1, "H": 1, "N": 4}
    periods: ClassVar = {"B": ("batch", 2), "H": ("head", 2)}

    def axes(self, tensor: str) -> tuple[str, ...]:
        return "batch", "token", "head", "channel"

    def cases(self, limits: Limits) -> list[Case]:
        cases = super().cases(limits)
        if self.documents and all(case.sizes["T"] < SHORT for case in cases):
            raise GradgateError(f"Documents need limits that allow a T of {SHORT} or more.")
        return cases

    def fit(self, case: Case, limits: Limits) -> Case:
        case = super().fit(case, limits)
        return case if case.sizes["T"] >= SHORT else Case(case.sizes)

    def _positions(self, rng: Generator, B: int, T: int) -> Array:
        """Draw documents that start on a tile's edge and anywhere. One has a single token."""
        if not self.documents or T < SHORT:
            return document_positions(B, T).astype("int32")
        starts = [{a, T - b} for a, b in rng.integers(1, T // 4, (B, 2)).tolist()]
        starts[0].add(min(starts[0]) + 1)
        starts[-1].add((T - 1) // 16 * 16 or T // 2)
        return document_positions(B, T, [sorted(row) for row in starts]).astype("int32")


def draw_zeroed(rng: Generator, T: int) -> Array:
    """Draw the tokens that get zero keys: the first, and a third of the middle ones."""
    zeroed = rng.random(T) < 1 / 3
    zeroed[0], zeroed[1], zeroed[-1] = True, False, False
    return zeroed
