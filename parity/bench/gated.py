"""A workload that has passed its own checks, and is ready to be timed."""

from collections.abc import Callable
from typing import NamedTuple

from gradgate.gpu.graph.program import Program
from gradgate.parity.report.results import CaseResult


class Gated(NamedTuple):
    """`step` replays `program` so many `times`, waits, and says if all was finite.

    Each time takes so many `tokens`. The program `stands_alone` if by itself it does that work.
    """

    checks: list[CaseResult]
    program: Program
    step: Callable[[], bool]
    tokens: int
    times: int = 1
    stands_alone: bool = True
