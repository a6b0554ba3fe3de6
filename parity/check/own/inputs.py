"""Reads the declared inputs of an op, such as "B T C", and chooses awkward sizes for them."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradgate.oracle.spec.errors import GradgateError

NUMBER = r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"

# A size takes its values from one of these lists, a case from one column. Lengths grow while widths
# jump about, so that long rows are narrow and a failure points to one size.
BATCHES = 1, 3, 2, 1, 2, 2, 3, 1, 3, 1, 2, 1, 2, 3, 1, 2, 1, 1
HEADS = 2, 4, 1, 1, 3, 6, 2, 4, 1, 3, 2, 3, 2, 1, 3, 1, 2, 2
LENGTHS = 1, 3, 4, 5, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 515
WIDTHS = 64, 7, 1024, 4100, 513, 31, 32, 33, 256, 70, 16, 129, 63, 48, 65, 20, 128, 24
MOST_ELEMENTS = 2**15  # of an input, so that finite differences stay quick

REAL: dict[tuple[int, ...], int] = {BATCHES: 4, HEADS: 16, LENGTHS: 4096, WIDTHS: 4096}
REAL_HEAD_SIZE = 128
REAL_COUPLED_LENGTH = 512  # where tokens are not independent, the reference must take them all
MOST_REAL, MOST_REAL_DRAWN = 2**26, 2**19  # elements of a tensor, and of its part that is drawn

Shape = tuple[str, ...]  # each the name of a size, or a number


@dataclass(frozen=True)
class Input:
    """An input's shape. It holds indices `below` a size, or reals, perhaps `within` a range."""

    shape: Shape
    below: str = ""
    within: tuple[float, float] | None = None
    constant: bool = False

    @property
    def varied(self) -> bool:
        """Whether it gets a gradient."""
        return not (self.below or self.constant)


def read_inputs(given: Any) -> dict[str, Input]:
    if not (given and isinstance(given, Mapping)):
        raise GradgateError(
            f"A reference needs the shapes of its inputs, as {{'x': 'B T C'}}, not {given!r}."
        )
    inputs = {name: _read(name, text) for name, text in given.items()}
    if not any(x.varied for x in inputs.values()):
        raise GradgateError("At least one input must hold real numbers that are not constant.")
    return inputs


def lengths(shape: Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(int(size) if size.isdecimal() else sizes[size] for size in shape)


def choices_of(inputs: Mapping[str, Input]) -> dict[str, tuple[int, ...]]:
    """Return each size's list of values. A size is a width if some real input's rows have it."""
    sizes = [size for x in inputs.values() for size in (*x.shape, x.below) if size.isidentifier()]
    widths = {size for x in inputs.values() for size in ([x.below] if x.below else x.shape[-1:])}
    named = {"B": BATCHES, "H": HEADS, "T": LENGTHS}
    return {size: named.get(size, WIDTHS if size in widths else LENGTHS) for size in sizes}


def least_sizes(inputs: Mapping[str, Input]) -> dict[str, int]:
    return {size: 4 if values == WIDTHS else 1 for size, values in choices_of(inputs).items()}


def awkward_sizes(inputs: Mapping[str, Input]) -> list[dict[str, int]]:
    """Return the sizes of the plain cases. Sizes with one list start at different places in it."""
    choices, table = choices_of(inputs), []
    for column in range(len(LENGTHS)):
        sizes = {}
        for place, (size, values) in enumerate(choices.items()):
            earlier = list(choices.values())[:place].count(values)
            sizes[size] = values[(column + 5 * earlier) % len(values)]
        shapes = [x.shape for x in inputs.values()]
        table.append(
            _shrunk(sizes, shapes, MOST_ELEMENTS, list(sizes), lambda n: n // 4 * 2 + n % 2)
        )
    return table


def model_sizes(
    inputs: Mapping[str, Input], outputs: Sequence[Shape], periods: Mapping[str, int]
) -> dict[str, int]:
    """Return sizes as in a real model. Of those with a period, the reference sees one."""
    choices, shapes = choices_of(inputs), [*(x.shape for x in inputs.values()), *outputs]
    sizes = {size: REAL[values] for size, values in choices.items()}
    coupled = [size for size in sizes if size not in periods]
    sizes |= {size: REAL_COUPLED_LENGTH for size in coupled if choices[size] == LENGTHS}
    sizes |= {size: REAL_HEAD_SIZE for size in sizes if "H" in sizes and choices[size] == WIDTHS}
    drawn = _shrunk(sizes | dict(periods), shapes, MOST_REAL_DRAWN, coupled, lambda n: n // 2)
    sizes |= {size: drawn[size] for size in coupled}
    return _shrunk(sizes, shapes, MOST_REAL, list(periods), lambda n: n // 2)


def _shrunk(
    sizes: dict[str, int],
    shapes: Iterable[Shape],
    most: int,
    movable: Sequence[str],
    halved: Callable[[int], int],
) -> dict[str, int]:
    """Halve the largest movable size of each shape, until it has at `most` so many elements."""
    sizes = dict(sizes)
    for shape in shapes:
        while math.prod(lengths(shape, sizes)) > most:
            large = [size for size in shape if size in movable and sizes[size] >= 8]
            if not large:
                break
            size = max(large, key=sizes.__getitem__)
            sizes[size] = halved(sizes[size])
    return sizes


def _read(name: Any, text: Any) -> Input:
    if not (isinstance(name, str) and name.isidentifier() and isinstance(text, str)):
        raise GradgateError(
            f"An input is a name and a shape, as 'x': 'B T C', not {name!r}: {text!r}."
        )
    shape, *traits = (part.strip() for part in text.split(","))
    read = Input(tuple(shape.split()))
    for trait in traits:
        span = re.fullmatch(f"from {NUMBER} to {NUMBER}", trait)
        if span and -math.inf < float(span[1]) < float(span[2]) < math.inf:
            read = replace(read, within=(float(span[1]), float(span[2])))
        elif below := re.fullmatch(r"below (\w+)", trait):
            read = replace(read, below=below[1])
        elif trait == "constant":
            read = replace(read, constant=True)
        else:
            raise GradgateError(
                f"After the shape of {name} may come 'from 0 to 1', 'below V' or 'constant', "
                f"not {trait!r}."
            )
    for size in (*read.shape, *filter(None, [read.below])):
        if not (size.isidentifier() or re.fullmatch("[1-9][0-9]{0,8}", size)):
            raise GradgateError(
                f"A size of {name} must be a name or a number above 0, not {size!r}."
            )
    return read
