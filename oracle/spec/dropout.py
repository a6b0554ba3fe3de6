"""What decides a dropout's mask: each token's key, and the module that drops.

Channels 8i to 8i + 7 of a token take the eight 16-bit halves of Philox4x32-10's result for the
counter (i, the token's key, the module's `stream`, 0) and a key of 0, the low half of a word first.
A channel is dropped if its half is below `threshold`.
"""

import zlib
from typing import NamedTuple

LEVELS = 1 << 16
CHANNELS = 8  # that share a counter


class Dropout(NamedTuple):
    threshold: int
    stream: int

    @classmethod
    def of(cls, rate: float, module: str) -> "Dropout":
        """The module's own dropout at this rate, rounded to a 65,536th."""
        return cls(min(round(rate * LEVELS), LEVELS - 1), zlib.crc32(module.encode()) >> 1)
