"""RWKV-LM's token files: the ids end to end in a .bin, and where each document is in an .idx."""

import os
import struct
from pathlib import Path

import numpy as np

from gradgate.files import refuse_lfs_pointer, trying_to
from gradgate.formats.long_array import BLOCK, LongArray
from gradgate.oracle.spec.errors import GradgateError
from gradgate.progress_line import with_progress

# The magic, the version, the ids' type, and the lengths of the tables that follow.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats


def read_binidx(index: Path, vocab_size: int, tokenizer_size: int) -> LongArray:
    """Check the ids and return them lazily. One that the model or tokenizer lacks is an error."""
    path = index.with_suffix(".bin")
    dtype, size = _read_index(index)
    refuse_lfs_pointer(path)
    with trying_to(f"read {path}"), path.open("rb") as file:
        if (found := file.seek(0, os.SEEK_END)) != size:
            raise GradgateError(
                f"{path} has {found:,} bytes, but {index} describes {size:,}; one of them is "
                "incomplete or belongs to another pair."
            )
        tokens = LongArray.in_file(file, dtype, path)
    highest = 0
    for number, ids in enumerate(with_progress(tokens.blocks(), f"Checking {path}", tokens.size)):
        highest = max(highest, int(ids.max()))
        if ids.min() < 0 or highest >= vocab_size:
            at = int(np.argmax((ids < 0) | (ids >= vocab_size)))
            raise GradgateError(
                f"{path}, token {number * BLOCK + at + 1:,}: the id {ids[at]} is outside the "
                f"model's vocabulary (0 to {vocab_size - 1:,}); check --model or --tokenizer."
            )
    if highest >= tokenizer_size:
        raise GradgateError(
            f"{path} has ids up to {highest:,}, but the tokenizer only {tokenizer_size:,} tokens; "
            "give --tokenizer the one that made the file, such as 'world'."
        )
    return tokens


def _read_index(index: Path) -> tuple[np.dtype, int]:
    """Validate an .idx, and return the type of the ids and the size of its .bin in bytes."""

    def damaged(cause: str) -> GradgateError:
        return GradgateError(f"{index} is damaged: {cause}.")

    refuse_lfs_pointer(index)
    with trying_to(f"read {index}"), index.open("rb") as file:
        if not (header := file.read(_HEADER.size)).startswith(_MAGIC):
            raise GradgateError(f"{index} is not an index of RWKV-LM's, which starts with MMIDIDX.")
        if len(header) < _HEADER.size:
            raise damaged("it ends within its header")
        _, version, code, documents, groups = _HEADER.unpack(header)
        if version != 1:
            raise GradgateError(f"{index} is of version {version}, and only version 1 is read.")
        if code not in _TYPES:
            raise damaged(f"{code} is not the code of a type of integer")
        # The tables: each document's int32 size, its int64 offset, and each group's int64 start.
        needed = _HEADER.size + 12 * documents + 8 * groups
        if (found := file.seek(0, os.SEEK_END)) != needed:
            raise damaged(f"it has {found:,} bytes, and its header calls for {needed:,}")
        sizes = LongArray.in_file(file, "<i4", index, _HEADER.size)[:documents]
        offsets = LongArray.in_file(file, "<i8", index, _HEADER.size + 4 * documents)[:documents]

    dtype, end = np.dtype(_TYPES[code]), 0
    for tokens, starts in zip(sizes.blocks(), offsets.blocks(), strict=True):
        ends = end + tokens.cumsum(dtype=np.int64) * dtype.itemsize
        if tokens.min() < 0 or not np.array_equal(starts, [end, *ends[:-1]]):
            raise damaged("its documents do not follow one another")
        end = int(ends[-1])
    if not end:
        raise GradgateError(f"{index} lists no tokens.")
    return dtype, end
