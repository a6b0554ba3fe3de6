"""What the ops over [B, T, H, N] sequences share: packed documents, grouped heads and more."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.check.limits import Limits
from gradgate.parity.check.op import Case, Op
from gradgate.parity.check.real_sizes import REAL
from gradgate.parity.samples import document_positions
from gradgate.parity.spec.rounding import Rounding

ZERO_KEYS = "zero keys"

SHORT = 8  # with fewer tokens, awkward values or documents could leave a whole gradient near zero
LONGEST_CHUNK = 64  # tokens, as in flash-linear-attention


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


@dataclass(frozen=True)
class GroupedOp(SequenceOp):
    """An op whose H heads may share the keys of G heads, each of `real_group` in real models."""

    grouped: bool = False

    real_group: ClassVar[int]

    def traits(self, sizes: Mapping[str, Array]) -> dict[str, Array]:
        return {"where heads are grouped": sizes["G"] < sizes["H"]} if self.grouped else {}

    def cases(self, limits: Limits) -> list[Case]:
        cases = super().cases(limits)
        if self.grouped and all(case.sizes["G"] == 1 for case in cases):
            raise GradgateError(
                "Grouped heads need limits that allow an H with several groups, such as 4."
            )
        return cases

    def fit(self, case: Case, limits: Limits) -> Case:
        """With grouped heads, add G shared heads: two or more if H has such a divisor."""
        case = super().fit(case, limits)
        if not self.grouped:
            return case
        H = case.sizes["H"]
        G = next((n for n in range(2, int(H**0.5) + 1) if H % n == 0), 1)
        if case.values == REAL and H % self.real_group == 0:
            G = H // self.real_group
        return replace(case, sizes=case.sizes | {"G": G})

    def period(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Grouped heads repeat by whole groups."""
        group = {"H": sizes["H"] // sizes["G"], "G": 1} if self.grouped else {}
        return super().period(sizes) | group


def draw_zeroed(rng: Generator, T: int) -> Array:
    """Draw the tokens that get zero keys: the first, and a third of the middle ones."""
    zeroed = rng.random(T) < 1 / 3
    zeroed[0], zeroed[1], zeroed[-1] = True, False, False
    return zeroed


def uncancelled(terms: list[Array], rounding: Rounding) -> Array:
    """Return what rounding leaves of the terms of the log-decay's gradient.

    A chunked kernel sums them over the rest of the chunk, where most of them cancel. They do so
    exactly only if both sides were rounded alike, which flash-linear-attention's are not.
    """
    errors = sum(rounding(term) - term for term in terms)
    chunks = np.split(errors, range(LONGEST_CHUNK, terms[0].shape[1], LONGEST_CHUNK), axis=1)
    return np.concatenate([chunk[:, ::-1].cumsum(axis=1)[:, ::-1] for chunk in chunks], axis=1)
