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

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import Tokenizer

# All in characters.
PART = 2**18
LONGEST_UNCUT = 2**24
CONTEXT = 256  # encoded before a part, and on either side of a cut that is tested
SEARCHED = 2**16  # for one cut

# A cut must hold however much is seen on either side.
_REACHES = (CONTEXT - 1, 199, 157)
# The likeliest places first: before a word's space, at the edge of a word, anywhere.
_PLACES = [re.compile(place) for place in (r"(?<=\S)(?= \w)", r"\b", "")]
_TRIED = 16  # places of each kind


def parts_of(
    pieces: Iterable[str], tokenizer: Tokenizer, name: object
) -> Iterator[tuple[str, str]]:
    """Recut pieces of text at safe places, and yield each part after its context."""
    context, text, at = "", "", PART
    for piece in pieces:
        text += piece
        while at + SEARCHED + CONTEXT <= len(text):
            if cut := _cut_near(text, at, tokenizer):
                yield context, text[:cut]
                context, text, at = text[cut - CONTEXT : cut], text[cut:], PART
            elif (at := at + SEARCHED) > LONGEST_UNCUT:
                raise GradgateError(
                    f"{name} has {LONGEST_UNCUT:,} characters on end that the tokenizer can only "
                    "take at once; break them up."
                )
    yield context, text


def encode_after(context: str, text: str, tokenizer: Tokenizer) -> Array:
    """The ids that `text` has where it follows `context`."""
    skipped = tokenizer.encode(context).size if context else 0
    return tokenizer.encode(context + text)[skipped:]


def _cut_near(text: str, start: int, tokenizer: Tokenizer) -> int | None:
    for pattern in _PLACES:
        places = pattern.finditer(text, start, start + SEARCHED)
        for place in islice(places, _TRIED):
            with suppress(GradgateError):  # a closed vocabulary refuses half a word
                if _is_safe_cut(text, place.start(), tokenizer):
                    return place.start()
    return None


def _is_safe_cut(text: str, cut: int, tokenizer: Tokenizer) -> bool:
    """Whether a token ends here, and neither side changes the other's tokens."""

    def ahead(back: int, forth: int) -> bytes | None:
        """The ids after the cut with this much text on either side, or None if it splits one."""
        before = tokenizer.encode(text[cut - back : cut])
        both = tokenizer.encode(text[cut - back : cut + forth])
        is_edge = 0 < before.size < both.size and np.array_equal(before, both[: before.size])
        return both[before.size :].tobytes() if is_edge else None

    if not (tokens := ahead(CONTEXT, CONTEXT)):
        return False
    return all(ahead(reach, CONTEXT) == tokens and ahead(CONTEXT, reach) for reach in _REACHES)
