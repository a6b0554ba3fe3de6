"""A planted bug, and what the gate must say about it."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from gradgate.gpu import edits
from gradgate.gpu.sources import Edit, signatures
from gradgate.oracle.spec.config import Precision


class Kind(StrEnum):
    """The kinds of mistake. Reports show these words."""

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
    """An edit to the sources, and how the gate must fail on it.

    `case` must fail in each of the `precisions`, with `op` as the first op that departs. A bug in
    the wiring has no `op`, and then none may depart. The name of some failed check must end with
    `check`, and that of every one must contain `only`.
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
    architecture: int = 80  # the first whose GPUs run the edited code

    @classmethod
    def of(
        cls, name: str, kind: Kind, old: str, new: str, after: str = "", before: str = "", **x: Any
    ) -> "Bug":
        """The bug that puts `new` for `old` in `file`. The other keywords are the fields.

        Where `old` stands several times, `after` is code that precedes it, or `before` follows it.
        """
        old, new = (f"{after} {code} {before}".strip() for code in (old, new))
        return cls(name, kind, Edit(x.pop("file"), old, new), **x)

    @property
    def hazardous(self) -> bool:
        """Whether it could harm a GPU's other work, so that only the emulator runs it."""
        return self.kind in HAZARDS or self.needs_emulator

    @property
    def kernel(self) -> str:
        """The `__global__` function in whose own body the edit lies, if any."""
        path = self.edit.path
        if path.suffix != ".cu":
            return ""
        source = path.read_text("utf-8")
        matched = edits.find(source, self.edit.old, python=False).tokens
        function = source[: matched[len(matched) // 2].start].rpartition("\n}\n")[2]
        head = function.partition("__global__")[2].partition("{")[0].replace("(", " ").split()
        return next((kernel for kernel in signatures(path.stem) if kernel in head), "")
