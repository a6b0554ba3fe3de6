"""A progress line on the terminal for a long pass over the data, erased afterwards."""

import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from gradgate.terminal import one_line

EVERY = 0.5  # seconds, so that a short pass shows nothing

_Part = TypeVar("_Part", bound=Sized)


def with_progress(parts: Iterable[_Part], doing: str, total: int | None = None) -> Iterator[_Part]:
    """Yield the parts, and show their summed sizes as a share of `total`, or else as tokens."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield from parts
        return
    done, line, last = 0, "", time.monotonic()
    try:
        for part in parts:
            done += len(part)
            if time.monotonic() - last >= EVERY:
                count = f"{done / total:.0%}" if total else f"{done:,} tokens"
                line = one_line(f"{doing}: {count}")
                _show(line[1 - shutil.get_terminal_size().columns :])
                last = time.monotonic()
            yield part
    finally:
        if line:
            _show("")


def _show(line: str) -> None:
    print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
