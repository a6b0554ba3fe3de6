"""Draws the heat maps that show where a tensor is wrong."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare.metric import Check
from gradgate.parity.report.results import CaseResult

# A colour for each level of an `ErrorMap`. They darken throughout, so they also read in grey.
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
    """The failing tensors that are `shown`, out of `total`. `void` more had no usable inputs."""

    shown: list[tuple[str, Check]]
    total: int
    void: int


def gallery(case: CaseResult, most: int) -> Gallery:
    """Choose up to `most` failing tensors: the culprit, the other ops, and then the rest."""
    lead = {culprit.name: culprit.check} if (culprit := case.culprit) else {}
    first = lead | {name: c for name, c in case.first_failures.items() if name not in lead}
    void = len({name for name, _ in case.failures} - first.keys())
    return Gallery(list(first.items())[:most], len(first), void)


def picture(levels: Array) -> str:
    """Return the data URL of a PNG image with a pixel for each cell."""
    image, png = Image.fromarray(levels), io.BytesIO()
    image.putpalette(bytes.fromhex("".join(colour[1:] for colour in LEGEND.values())))
    image.save(png, "png", optimize=True)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def lines(places: Sequence[float], direction: str) -> str:
    """Return an SVG path of vertical ("v") or horizontal ("h") lines across a 100 × 100 box."""
    form = "M{:.4g} 0v100" if direction == "v" else "M0 {:.4g}h100"
    return "".join(form.format(100 * place) for place in places if place)
