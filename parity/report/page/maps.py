"""Pictures of where a tensor is wrong."""

import base64
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare.metric import Check
from gradgate.parity.report.results import CaseResult

# One for each of `parity.damage`'s levels. They darken throughout, so they read without colour.
LEGEND = {
    "below 0.1": "#f4f6f8",
    "to 1": "#d5dde5",
    "to 10": "#fdb863",
    "to 100": "#ec7014",
    "to 1,000": "#c2182f",
    "more": "#6a0b4d",
    "NaN or ∞": "#0b0b22",
}


class Gallery(NamedTuple):
    """`shown` are failing tensors by name, of `total`. Those without usable inputs are `void`."""

    shown: list[tuple[str, Check]]
    total: int
    void: int


def gallery(case: CaseResult, most: int) -> Gallery:
    """Each tensor's first failure: the culprit, the other ops, and then the rest."""
    culprit = case.culprit
    first = {culprit.name: culprit.check} if culprit else {}
    for name, check in sorted(case.failures, key=lambda item: not item[1].origin):
        if not check.void:
            first.setdefault(name, check)
    void = len({name for name, _ in case.failures} - first.keys())
    return Gallery(list(first.items())[:most], len(first), void)


def picture(levels: Array) -> str:
    """As the address of a PNG image with a pixel for each cell."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width = levels.shape
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0),  # a byte into a palette
        b"PLTE": bytes.fromhex("".join(colour[1:] for colour in LEGEND.values())),
        b"IDAT": zlib.compress(np.pad(levels, ((0, 0), (1, 0))).tobytes(), 9),  # rows unfiltered
        b"IEND": b"",
    }
    image = b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*item) for item in chunks.items())
    return "data:image/png;base64," + base64.b64encode(image).decode()


def lines(places: Sequence[float], direction: str) -> str:
    """An SVG path of lines right across a box of 100 by 100: "v" for upright ones, or "h"."""
    form = "M{:.4g} 0v100" if direction == "v" else "M0 {:.4g}h100"
    return "".join(form.format(100 * place) for place in places if place)
