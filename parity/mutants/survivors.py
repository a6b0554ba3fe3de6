"""Reads survivors.toml, which says why each known survivor passes the gate."""

import tomllib
from pathlib import Path
from typing import NamedTuple

# The classes of survivors. The first are right kernels too, so no gate should fail them.
EQUIVALENT = {
    "same": "the same results on every input that a model can give it",
    "speed": "the same results, with more or less work",
    "regrouped": "a sum in another order, which is as accurate",
}
MISSED = {
    "offsets": "wrong only past element 2³¹ of a tensor that no case makes so large",
    "gpu": "wrong only on a GPU: a race, a limit or a compiler's fault",
    "strays": "an access out of bounds that changes no result",
    "rounding": "less accurate, but within the bound",
    "sizes": "wrong only for sizes or values that no case has",
}


class Review(NamedTuple):
    """A survivor's class, which is its table in the file, and the reason."""

    verdict: str
    reason: str


_TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
REVIEWS = {
    name: Review(verdict, reason)
    for verdict, table in _TABLES.items()
    for name, reason in table.items()
}
