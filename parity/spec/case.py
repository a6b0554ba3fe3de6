"""A hard case of one op or a few: fixed sizes, and inputs that no random model makes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.placement import place_apart
from gradgate.gpu.graph.program import Program
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import INT32, Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import Precision
from gradgate.parity.compare.metric import Check
from gradgate.parity.samples import document_positions, spread


@dataclass(frozen=True)
class OpCase(ABC):
    """A case on B rows of T tokens and H heads. The gate replays each op that it records.

    `documents` lists, for the first rows, the tokens that begin a further document. Unless `hopper`
    is None, the case takes Hopper's kernels or the portable ones, on that many `processors`.

    `magnitude` is the size of its activations and gradients. An error is relative to a tensor's
    largest element, so a case makes whole tensors large: one outlier would hide all the rest.
    """

    name: str
    B: int
    T: int
    H: int = 1
    documents: tuple[tuple[int, ...], ...] = ()
    _: KW_ONLY
    hopper: bool | None = None
    processors: int = 2
    magnitude: float = 1
    fp8: bool = False  # it runs only in that precision

    @abstractmethod
    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        """Uploads the inputs, and records the forward and the backward pass."""

    def program(self, runtime: Runtime, precision: Precision, seed: int = 0) -> Program:
        """The recorded program, placed in memory and compiled."""
        place_apart(p := self._recorded(runtime, precision, seed))
        runtime.load(p.variants)
        return p

    def programs(self, runtime: Runtime, precision: Precision, seed: int = 0) -> Iterator[Program]:
        """The programs that the gate replays. Each has run before the next is asked for."""
        yield self._recorded(runtime, precision, seed)

    def other_checks(self, runtime: Runtime, precision: Precision) -> list[Check]:
        """Checks of what no reference can express."""
        return []

    def upload(self, p: Program, array: Array) -> Tensor:
        """The array as a tensor of type `real`, with a row for each token."""
        return p.runtime.tensor(array.reshape(self.B * self.T, -1), p.real)

    def random(self, p: Program, rng: Generator, width: int) -> Tensor:
        """A tensor of the case's magnitude, with a row for each token."""
        return self.upload(p, spread(rng, (self.B * self.T, width), self.magnitude))

    def _recorded(self, runtime: Runtime, precision: Precision, seed: int) -> Program:
        p = Program(runtime, precision)
        positions = runtime.tensor(document_positions(self.B, self.T, self.documents), INT32)
        self.record(p, positions, np.random.default_rng(seed))
        return p
