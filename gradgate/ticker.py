"""A progress bar on the terminal for a long pass over the data."""

import sys
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from gradgate.terminal import one_line

DELAY = 0.5  # seconds, so that a short pass shows nothing

_Part = TypeVar("_Part", bound=Sized)


def ticking(parts: Iterable[_Part], doing: str, total: int | None = None) -> Iterator[_Part]:
    """Yield the parts, and count their sizes towards `total`, or else as tokens."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield from parts
        return
    from tqdm import tqdm

    name, unit = one_line(doing), "" if total else " tokens"
    with tqdm(desc=name, total=total, unit=unit, unit_scale=True, delay=DELAY, leave=False) as bar:
        for part in parts:
            bar.update(len(part))
            yield part
