"""A trial, which is one fuzzed case, and the protocol of what can be fuzzed."""

import hashlib
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.config import Precision
from gradgate.parity.compare.metric import Check
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs

Groups = dict[str, list[Check]]


class Subject(Protocol):
    """An op, a kind of model, or a property. Saved trials name it and its inputs."""

    @property
    def precisions(self) -> tuple[Precision, ...]: ...

    def strategy(self, draw: Draw) -> Inputs: ...

    def check(self, runtime: Runtime, precision: Precision, inputs: Inputs) -> Groups: ...


@dataclass(frozen=True)
class Trial:
    """One fuzzed case. It holds its arrays, not a seed, so it outlives changes to a strategy.

    The inputs `hopper` and `processors` decide its kernels and their grids, whatever the GPU.
    Without them it takes the portable kernels, on the GPU's own processors.
    """

    subject: str
    precision: Precision
    inputs: Inputs

    @property
    def hopper(self) -> bool:
        return bool(self.inputs.get("hopper"))

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.subject} {self.precision}".encode())
        for name, x in sorted(self.inputs.items()):
            is_array = isinstance(x, np.ndarray)
            digest.update(f"{name} {x.shape if is_array else x}".encode())
            digest.update(x.tobytes() if is_array else b"")
        return digest.hexdigest()[:12]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Prints briefly for Hypothesis, which would otherwise spell out every array."""
        printer.text(str(self))

    def __str__(self) -> str:
        """Lists the inputs, but not the weights, whose shapes the config implies."""
        parts = [
            f"{name} {list(x.shape)}" if isinstance(x, np.ndarray) else f"{name}={x}"
            for name, x in self.inputs.items()
            if "." not in name
        ]
        return f"{self.subject} in {self.precision}: {', '.join(parts)}"
