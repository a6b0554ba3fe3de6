"""The default sizes of a run on examples: how long a row may be, and how much a step takes."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gradgate.data.tokens.examples import Examples
from gradgate.training.batches.example_set import ExampleSet, padded_length
from gradgate.training.settings import Settings

ENOUGH_STEPS = 100  # in an epoch, below which a step takes fewer examples
SMALLEST_STEP = 6  # examples, below which a default batch is not made smaller
DOCUMENT_ROWS = 4  # a document has no reply to finish, and lengthens a row only so many times
_ALIGNMENT = 16


def following_the_data(data: ExampleSet, usual: int) -> ExampleSet:
    """The examples in rows that hold the longest: at least `usual`, at most `data.seq_len`."""
    needed = _longest(data.examples, DOCUMENT_ROWS * usual)
    seq_len = min(max(-(-needed // _ALIGNMENT) * _ALIGNMENT, usual), data.seq_len)
    return replace(data.cut_to(seq_len), pack_len=usual)


def within_memory(data: ExampleSet, usual: int, fits: Callable[[int], bool]) -> ExampleSet:
    """The examples cut to the longest rows that fit, but to no less than `usual` tokens."""
    if data.seq_len <= usual or fits(data.seq_len):
        return data
    lengths = [usual]
    while (longer := padded_length(lengths[-1] + 1)) < data.seq_len:
        lengths.append(longer)
    fitting = bisect_left(lengths, True, lo=1, key=lambda length: not fits(length))
    shorter = following_the_data(data.cut_to(lengths[fitting - 1]), usual)
    return replace(shorter, pack_len=data.pack_len)


def with_small_steps(settings: Settings, examples: int) -> Settings:
    """The settings with so few rows in a step that an epoch has enough steps."""
    most = max(SMALLEST_STEP, examples // ENOUGH_STEPS) // settings.ranks
    batch_size = max(min(settings.batch_size, most), 1)
    accumulated = max(min(settings.accumulation_steps, most // batch_size), 1)
    return replace(settings, batch_size=batch_size, accumulation_steps=accumulated)


def with_enough_rows(data: ExampleSet, rows_per_step: int) -> ExampleSet:
    """The examples packed only as far as leaves an epoch enough steps, or else not at all."""
    wanted, counts = ENOUGH_STEPS * rows_per_step, data.epoch_lengths
    if data.epoch_examples <= wanted:
        return replace(data, packed=False)
    lengths, times = np.array(list(counts.items())).T

    def leaves_too_few(width: int) -> bool:
        """Whether a perfect packing gives too few rows. A longer example takes one."""
        return bool(np.minimum(lengths, width) @ times < wanted * width)

    if not leaves_too_few(data.width):
        return data
    width = bisect_left(range(1, data.width), True, key=leaves_too_few)
    return replace(data, pack_len=width // _ALIGNMENT * _ALIGNMENT or width)


def _longest(examples: Examples, of_documents: int) -> int:
    """The most tokens up to an example's last trained one; at most `of_documents` for a text."""
    longest = 0
    for entries in examples.table.blocks():
        sizes, is_document = entries["length"] + 1, entries["trained"] == entries["length"]
        longest = max(longest, np.where(is_document, sizes.clip(max=of_documents), sizes).max())
    return int(longest)
