"""The file of `generate --data`, which is written as FILE.partial until it has every answer.

That has a line of settings, and then the answers as they ended, each written with one call.
"""

import filecmp
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from gradgate.files import atomic_write, sync_folder, try_lock, trying_to
from gradgate.oracle.spec.errors import GradgateError

_MARK = b'{"gradgate_answers": 1, '
_SYNC_S = 5


class Answers:
    """The answers so far. `places` has each one's offset, by its prompt's index and its own.

    `settings` are those with which they were sampled, and are empty if there are no answers.
    """

    def __init__(self, out: Path, file: BinaryIO) -> None:
        self.out, self.partial, self._file = out, partial_of(out), file
        self.places: dict[tuple[int, int], int] = {}
        self.settings: dict[str, Any] = {}
        self._synced, self._end = time.monotonic(), 0

    def scan(self) -> None:
        """Find the answers. A line that a kill or a crash has damaged is sampled again."""
        self._file.seek(0)
        if not _MARK.startswith(start := self._file.read(len(_MARK))):
            raise GradgateError(
                f"{self.partial} is in the way, and is not gradgate's; move it, or give another "
                "--out."
            )
        header = start + self._file.readline()
        at = self._end = len(header)
        for line in self._file:
            with suppress(ValueError, TypeError, KeyError):
                if line.endswith(b"\n"):
                    answer = json.loads(line)
                    self.places[answer["index"], answer["sample"]], self._end = at, at + len(line)
            at += len(line)
        if self.places:
            try:
                self.settings = dict(json.loads(header)["settings"])
            except (ValueError, TypeError, KeyError):
                raise GradgateError(
                    f"The first line of {self.partial} is damaged; move the file, or give another "
                    "--out."
                ) from None

    def begin(self, settings: dict[str, Any]) -> None:
        """Go on after the last whole answer, or start with these settings if there is none."""
        with trying_to(f"write {self.partial}"):
            self._end = self._file.truncate(self._end if self.places else 0)
        if not self.places:
            self._append(_MARK + as_line({"settings": settings})[1:])

    def add(self, answer: dict[str, Any]) -> None:
        self.places[answer["index"], answer["sample"]] = self._append(as_line(answer))

    def finish(self) -> None:
        """Write the answers in order under the final name, and then delete the partial file."""
        ordered = self.out.with_name(f"{self.out.name}.{os.getpid()}.ordered")
        try:
            with atomic_write(ordered) as file:
                for _, at in sorted(self.places.items()):
                    self._file.seek(at)
                    file.write(self._file.readline())
            with trying_to(f"write {self.out}"):
                # A kill may have come between the last two steps.
                if os.path.lexists(self.out) and not filecmp.cmp(ordered, self.out, shallow=False):
                    raise GradgateError(
                        f"{self.out} already exists, so the answers stay in {self.partial}; move "
                        "the first, and give the same command again."
                    )
                ordered.replace(self.out)
                sync_folder(self.out.parent)
                self.partial.unlink()
        finally:
            ordered.unlink(missing_ok=True)

    def _append(self, line: bytes) -> int:
        at = self._end
        with trying_to(f"write {self.partial}"):
            self._file.write(line)
            self._file.flush()
            if time.monotonic() - self._synced >= _SYNC_S:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        self._end += len(line)
        return at


def partial_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.partial")


@contextmanager
def opened_answers(out: Path) -> Iterator[Answers]:
    """Open and lock the partial file. One that has no answer at the end is deleted."""
    if os.path.isdir(out) or (os.path.lexists(out) and not os.path.lexists(partial_of(out))):  # noqa: PTH112
        raise GradgateError(f"{out} already exists; move it, or give another --out.")
    path = partial_of(out)
    with trying_to(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    try:
        if not try_lock(file, f"{path} cannot be locked ({{}}); let nothing else write to it."):
            raise GradgateError(f"Another process is writing {path}.")
        answers = Answers(out, file)
        with trying_to(f"read {path}"):
            answers.scan()
        try:
            yield answers
        finally:
            if not answers.places:
                path.unlink(missing_ok=True)
    finally:
        with suppress(OSError):  # a write that failed has been reported
            file.close()


def as_line(values: object) -> bytes:
    """A line of JSON. A lone surrogate becomes its escape."""
    return f"{json.dumps(values, ensure_ascii=False, default=str)}\n".encode(
        errors="backslashreplace"
    )
