"""A planted bug, and what the gate must say about it."""

import re
from dataclasses import dataclass
from enum import StrEnum

from gradgate.gpu.sources import Edit, signatures
from gradgate.oracle.spec.config import Precision


class Kind(StrEnum):
    TERM = "dropped term"
    SIGN = "flipped sign"
    MASK = "off-by-one mask"
    TRANSPOSE = "transposed"
    CARRY = "skipped carry"
    OVERWRITE = "overwritten sum"
    INDEX = "wrong index"
    FORMULA = "wrong formula"
    NUMERICS = "poor numerics"
    SHORT = "cut short"
    STALE = "stale copy"
    FROZEN = "frozen value"
    WIRING = "wrong wiring"
    TAIL = "missing tail guard"
    STRAY = "stray access"
    BARRIER = "missing barrier"
    WAIT = "missing wait"
    EARLY = "released too early"
    ALIAS = "aliased buffer"
    ENDLESS = "endless loop"


# These leave their memory, race or hang.
HAZARDS = {Kind.TAIL, Kind.STRAY, Kind.BARRIER, Kind.WAIT, Kind.EARLY, Kind.ALIAS, Kind.ENDLESS}


@dataclass(frozen=True)
class Bug:
    """`case` must fail in each of the `precisions`, with `op` as the first op that departs.

    A bug in the wiring has no `op`, and then none may depart. The name of some failed check must
    end with `check`, and that of every one must contain `only`.
    """

    name: str
    kind: Kind
    edit: Edit
    case: str
    op: str = ""
    check: str = ""
    only: str = ""
    precisions: tuple[Precision, ...] = ("fast",)
    needs_emulator: bool = False  # it races although its kind does not say so, or is in its code
    needs_gpu: bool = False
    architecture: int = 80  # the first whose cards run the edited code

    @property
    def hazardous(self) -> bool:
        """Then only the emulator runs it."""
        return self.kind in HAZARDS or self.needs_emulator

    @property
    def kernel(self) -> str:
        """The `__global__` function in whose own body the edit lies, if any."""
        path = self.edit.path
        if path.suffix != ".cu":
            return ""
        before = path.read_text("utf-8").partition(self.edit.old)[0].rpartition("\n}\n")[2]
        opened = (
            k for k in signatures(path.stem) if re.search(rf"__global__ [^{{]*\b{k}\(", before)
        )
        return next(opened, "")
