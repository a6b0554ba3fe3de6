"""Counts of what deserves a warning while data is tokenised, over all its files."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gradgate.formats.row import excerpt, place
from gradgate.oracle.spec.arrays import Array

Where = tuple[int, int]  # a file's number and a line

_NAMED = 5


class BadRow(NamedTuple):
    number: int  # of its file
    line: int
    cause: str


@dataclass
class Tally:
    """How often each thing was seen, and where first."""

    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, Where] = field(default_factory=dict)

    def add(self, what: str, where: Where, times: int = 1) -> None:
        self.counts[what] += times
        self.firsts.setdefault(what, where)


@dataclass
class Findings:
    remarks: Tally = field(default_factory=Tally)  # how renderings differ from their rows
    spellings: Tally = field(default_factory=Tally)  # of special tokens, in the user's own text
    has_conversation: bool = False
    bad_rows: list[BadRow] = field(default_factory=list)  # skipped, and not yet listed

    def taken_from(self, results: Iterable[tuple[Array, "Findings"]]) -> Iterator[Array]:
        """Add each job's findings to these, and pass its tokens on."""
        for tokens, later in results:
            for ours, theirs in ((self.remarks, later.remarks), (self.spellings, later.spellings)):
                for what, where in theirs.firsts.items():
                    ours.add(what, where, theirs.counts[what])
            self.has_conversation |= later.has_conversation
            yield tokens

    def warnings(self, files: Sequence[Path]) -> Iterator[tuple[int, str]]:
        """Yield each warning, with the number of the file that it names."""
        for remark, (number, line) in self.remarks.firsts.items():
            yield number, f"{place(files[number], line, self.remarks.counts[remark])}: {remark}."
        if counts := self.spellings.counts:
            number, line = min(self.spellings.firsts.values())
            named = [f"{count:,} of {excerpt(text)}" for text, count in counts.most_common(_NAMED)]
            more = f" and {len(counts) - _NAMED:,} other kinds" if len(counts) > _NAMED else ""
            yield (
                number,
                f"The data spells out special tokens, first in {place(files[number], line)}, and "
                f"they are read as those tokens: {counts.total():,} in all, {', '.join(named)}"
                f"{more}.",
            )
