"""The loss mask: which of a text's tokens overlap its trained spans of characters.

Tokenizers here give ids without offsets. So a position in a text is measured by the width of the
tokens for all that precedes it, which does not depend on how tokens merge across that position.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from gradgate.data.chat.chat import Rendering
from gradgate.data.chat.literals import encode_around
from gradgate.oracle.spec.arrays import Array
from gradgate.tokenization.tokenizer import Tokenizer

_CONTEXT = 32  # characters before a piece, more than a token that swallows spaces has


def encode_with_mask(rendering: Rendering, tokenizer: Tokenizer) -> tuple[Array, Array]:
    """The text's ids, and which of those tokens reach into a trained span."""
    ids = encode_around(rendering.text, rendering.literals, tokenizer)
    return ids, _mask(rendering, ids, tokenizer)


def _mask(rendering: Rendering, ids: Array, tokenizer: Tokenizer) -> Array:
    if rendering.trained == [(0, len(rendering.text))]:
        return np.ones(ids.size, bool)
    edges = np.concatenate([[0], tokenizer.widths(ids).cumsum()])
    cuts = [at for span in rendering.trained for at in span]
    mask = np.zeros(ids.size, bool)
    for start, end in _offsets(rendering, cuts, edges[-1], tokenizer).reshape(-1, 2):
        if start < end:
            mask[edges.searchsorted(start, "right") - 1 : edges.searchsorted(end)] = True
    return mask


def _offsets(rendering: Rendering, cuts: Sequence[int], whole: int, tokenizer: Tokenizer) -> Array:
    """The total width of the tokens before each cut. `whole` is that of the whole text."""
    text = rendering.text

    def byte_count(start: int, end: int) -> int:
        return len(text[start:end].encode())

    def width(start: int, end: int) -> int:
        literals = [(a - start, b - start) for a, b in rendering.literals if start <= a < b <= end]
        return int(tokenizer.widths(encode_around(text[start:end], literals, tokenizer)).sum())

    def width_in_context(start: int, end: int) -> int:
        """A piece alone may gain a space at its start, or keep one that a token swallows."""
        first = max(start - _CONTEXT, 0)
        return width(first, end) - width(first, start)

    # The widths of pieces add up. In a byte-level vocabulary they are mostly just their bytes.
    for measure in [byte_count] * tokenizer.byte_level + [width_in_context]:
        offsets = np.cumsum([measure(*piece) for piece in pairwise([0, *cuts, len(text)])])
        if offsets[-1] == whole:
            return offsets[:-1]
    return np.array([width(0, cut) for cut in cuts])
