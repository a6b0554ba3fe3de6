"""Common GPUs by name, as far as planning a run's memory has to know them."""

import re
from typing import NamedTuple

from gradgate.gpu.runtimes.dry import DescribedCard
from gradgate.oracle.spec.errors import GradgateError

CONTEXT_GIB = 0.6  # what starting CUDA takes


class Card(NamedTuple):
    """`gib` is about what CUDA offers of its memory, which is less than the name says."""

    gib: float
    architecture: int
    processors: int


CARDS = {
    "RTX 3060": Card(11.6, 86, 28),
    "RTX 4070": Card(11.6, 89, 46),
    "RTX 5080": Card(15.4, 120, 84),
    "RTX 4080": Card(15.5, 89, 76),
    "L4": Card(21.9, 89, 58),
    "A10": Card(21.9, 86, 72),
    "RTX 3090": Card(23.5, 86, 82),
    "RTX 4090": Card(23.5, 89, 128),
    "RTX 5090": Card(31.3, 120, 170),
    "A100-40GB": Card(39.3, 80, 108),
    "A40": Card(44.3, 86, 84),
    "L40S": Card(44.3, 89, 142),
    "RTX A6000": Card(47.4, 86, 84),
    "A100-80GB": Card(79.1, 80, 108),
    "H100": Card(79.1, 90, 132),
    "RTX PRO 6000": Card(94.9, 120, 188),
    "H200": Card(139.7, 90, 132),
    "B200": Card(178.3, 100, 148),
}
_UNNAMED = CARDS["RTX 4090"]  # it takes the portable kernels, as most cards do


def described_card(text: str) -> DescribedCard:
    """By a name in any spelling, or by its GiB."""
    name = next((name for name in CARDS if _plain(name) == _plain(text)), None)
    size = re.fullmatch(r"(\d{1,6}(\.\d+)?) ?(gi?b?)?", text.strip().lower())
    if name:
        card = CARDS[name]
    elif size and CONTEXT_GIB < float(size[1]) < 1000:  # above that are the names of other cards
        card = _UNNAMED._replace(gib=float(size[1]))
        name = f"a card of {card.gib:g} GiB"
    else:
        names = ", ".join(CARDS)
        raise GradgateError(f"--card must be from 1 to 999 GiB or one of {names}, not {text!r}.")
    free = (card.gib - CONTEXT_GIB) * 2**30
    return DescribedCard(name, free, card.architecture, card.processors)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|gi?b?$|[ _-]", "", name.lower())
