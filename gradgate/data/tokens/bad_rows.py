"""Counting and listing the rows that --skip-bad-rows leaves out."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gradgate.data.tokens.findings import BadRow, Findings
from gradgate.data.tokens.token_cache import find_report, scratch_file, write_report
from gradgate.formats.row import place
from gradgate.oracle.spec.arrays import Array

SHOWN = 10  # in a warning; a longer list is in a file


class SkippedRows:
    """The rows that one pass skips. The first are in memory, and a report file has them all."""

    def __init__(self, key: str, files: Sequence[Path]) -> None:
        self.count = 0
        self.first: list[BadRow] = []
        self._files = files
        self._key = hashlib.sha256(ascii([key, files]).encode()).hexdigest()[: len(key)]
        self._report: Path | None = None

    def taken_from(
        self, results: Iterable[tuple[Array, Findings]]
    ) -> Iterator[tuple[Array, Findings]]:
        """Record the bad rows in each job's findings, and pass the results on."""
        with scratch_file() as file:
            for tokens, findings in results:
                rows, findings.bad_rows = findings.bad_rows, []
                self.count += len(rows)
                self.first += rows[: SHOWN - len(self.first)]
                lines = (f"{self._listed(row)}\n" for row in rows)
                file.write("".join(lines).encode(errors="backslashreplace"))
                yield tokens, findings
            if self.count > SHOWN:
                self._report = write_report(self._key, file)

    def recall(self, count: int, first: Iterable[tuple[int, int, str]]) -> bool:
        """Restore the count and first rows from the cache. False if their report is gone."""
        self._report = find_report(self._key)
        if count > SHOWN and not self._report:
            return False
        self.count, self.first = count, [BadRow(*row) for row in first]
        return True

    def summary(self) -> str:
        lines = [self._heading(), *map(self._listed, self.first)]
        if self._report:
            lines.append(f"and {self.count - SHOWN:,} more. All are listed in {self._report}")
        return "\n  ".join(lines)

    def one_line(self) -> str:
        """The count and the first of them, for an error."""
        more = f" And {self.count - 1:,} more." * (self.count > 1)
        return f"{self._heading()} {self._listed(self.first[0])}{more}"

    def _heading(self) -> str:
        return f"Skipped {self.count:,} bad row{'s' * (self.count > 1)}:"

    def _listed(self, row: BadRow) -> str:
        return f"{place(self._files[row.number], row.line)}: {' '.join(row.cause.splitlines())}."
