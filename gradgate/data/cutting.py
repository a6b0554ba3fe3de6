"""Cutting a long text into parts whose tokens, end to end, are those of the whole.

No place is safe for every tokenizer: tokens span spaces and lines, SentencePiece's start each text
with a space, and in a long run of one character the tokens depend on where the run began. So a part
is encoded after some of the text before it, and the tokenizer itself is asked about each cut.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from gradgate.tokenizer import Tokenizer
from oracle.spec.arrays import Array
from oracle.spec.errors import GradgateError

PART = 2**18  # characters
LONGEST_UNCUT = 2**24
CONTEXT = 256

# A cut must hold wherever the text before it is taken to start.
_STARTS = (CONTEXT, CONTEXT - 1, 199, 157)
# The likeliest places first: before a word's space, at the edge of a word, anywhere.
_PLACES = [re.compile(place) for place in (r"(?<=\S)(?= \w)", r"\b", "")]
_TRIED = 8


def parts_of(
    pieces: Iterable[str], tokenizer: Tokenizer, name: object
) -> Iterator[tuple[str, str]]:
    """Pieces that were cut anywhere -> each part's context and the part, for `encode_after`."""
    context, text, at = "", "", PART
    for piece in pieces:
        text += piece
        while at + 3 * CONTEXT <= len(text):
            if cut := _cut_near(text, at, tokenizer):
                yield context, text[:cut]
                context, text, at = text[cut - CONTEXT : cut], text[cut:], PART
            elif (at := at + PART // 4) > LONGEST_UNCUT:
                raise GradgateError(
                    f"{name} has {LONGEST_UNCUT:,} characters on end that the tokenizer can only "
                    "take at once; break them up."
                )
    yield context, text


def encode_after(context: str, text: str, tokenizer: Tokenizer) -> Array:
    return tokenizer.encode(context + text)[tokenizer.encode(context).size if context else 0 :]


def _cut_near(text: str, start: int, tokenizer: Tokenizer) -> int | None:
    for pattern in _PLACES:
        places = pattern.finditer(text, start, start + 2 * CONTEXT)
        for place in islice(places, _TRIED):
            with suppress(GradgateError):  # a closed vocabulary refuses half a word
                if _holds(text, place.start(), tokenizer):
                    return place.start()
    return None


def _holds(text: str, cut: int, tokenizer: Tokenizer) -> bool:
    """Whether a token ends here, and neither side changes the other's tokens."""
    ahead = set()
    for start in _STARTS:
        before = tokenizer.encode(text[cut - start : cut])
        both = tokenizer.encode(text[cut - start : cut + CONTEXT])
        if not 0 < before.size < both.size or not np.array_equal(before, both[: before.size]):
            return False
        ahead.add(both[before.size :].tobytes())
    return len(ahead) == 1
