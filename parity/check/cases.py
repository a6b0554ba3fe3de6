"""A case, and the inputs that are drawn for it."""

from dataclasses import dataclass, field
from typing import Any

from gradgate.oracle.spec.arrays import Array

PLAIN = ""


@dataclass(frozen=True)
class Case:
    """`values` names what is awkward about the inputs, if anything is."""

    sizes: dict[str, int]
    values: str = PLAIN

    @property
    def name(self) -> str:
        shape = " ".join(f"{size}={n}" for size, n in self.sizes.items())
        return f"{shape}, {self.values}" if self.values else shape


@dataclass(frozen=True)
class Problem:
    """The kernel is called with `inputs` and then `fixed`, which get no gradient.

    `upstream` is each output's gradient, by the output's name. `zeros` names the gradients that
    are zero by structure. `by_row` is false where small rows are ill-conditioned. Where a few
    elements dwarf the others, `rest` marks those others. Only the oracle sees `hidden`.
    """

    inputs: dict[str, Array]
    upstream: dict[str, Array]
    fixed: dict[str, Array | int] = field(default_factory=dict)
    zeros: tuple[str, ...] = ()
    by_row: bool = True
    rest: dict[str, Array] = field(default_factory=dict)
    hidden: dict[str, Any] = field(default_factory=dict)

    @property
    def gradients(self) -> list[str]:
        return [f"d{name}" for name in self.inputs]
