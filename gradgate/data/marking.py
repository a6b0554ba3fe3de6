"""From spans of a text to its tokens.

`tokenizers` 1.0 gives no offsets. So a place in a text is measured by the width of the tokens for
all that precedes it, which does not depend on how tokens merge across that place.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from gradgate.data.chat import Rendering
from gradgate.tokenizer import Tokenizer
from oracle.spec.arrays import Array


def encode_marked(rendering: Rendering, tokenizer: Tokenizer) -> tuple[Array, Array]:
    """The text's ids, and which of those tokens reach into a trained span."""
    ids = tokenizer.encode(rendering.text)
    return ids, _marks(rendering, ids, tokenizer)


def _marks(rendering: Rendering, ids: Array, tokenizer: Tokenizer) -> Array:
    if rendering.trained == [(0, len(rendering.text))]:
        return np.ones(ids.size, bool)
    edges = np.concatenate([[0], tokenizer.widths(ids).cumsum()])
    cuts = [at for span in rendering.trained for at in span]
    marks = np.zeros(ids.size, bool)
    for start, end in _places(rendering.text, cuts, edges[-1], tokenizer).reshape(-1, 2):
        if start < end:
            marks[edges.searchsorted(start, "right") - 1 : edges.searchsorted(end)] = True
    return marks


def _places(text: str, cuts: Sequence[int], whole: int, tokenizer: Tokenizer) -> Array:
    """The width of the text before each cut. `whole` is that of all of it."""

    def byte_count(part: str) -> int:
        return len(part.encode())

    def width(part: str) -> int:
        return int(tokenizer.widths(tokenizer.encode(part)).sum())

    if tokenizer.byte_level:
        # The widths of pieces add up, and are their bytes unless the tokenizer normalises some.
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        for measure in (byte_count, width):
            places = np.cumsum([measure(piece) for piece in pieces])
            if places[-1] == whole:
                return places[:-1]
    return np.array([width(text[:cut]) for cut in cuts])
