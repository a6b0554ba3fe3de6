"""Arrow's IPC files and streams, a record batch at a time. `datasets` saves streams."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradgate.formats.datasets.columnar import IsWanted, opened, read_batches
from gradgate.formats.row import Found
from gradgate.oracle.spec.errors import GradgateError

_FILE, _STREAM = b"ARROW1", b"\xff" * 4
_END_OF_STREAM = _STREAM + bytes(4)


def read_arrow(path: Path, is_wanted: IsWanted) -> Iterator[Found]:
    with opened(path, "Arrow", (_FILE, _STREAM)) as file:
        from pyarrow import ipc

        if file.read(len(_FILE)) == _FILE:
            reader = ipc.open_file(file)
            stored = map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(max(file.seek(0, os.SEEK_END) - len(_END_OF_STREAM), 0))
            if file.read() != _END_OF_STREAM:  # pyarrow takes a cut between batches for the end
                raise GradgateError(f"{path} ends in the middle of its Arrow data; copy it again.")
            file.seek(0)
            stored = reader = ipc.open_stream(file)

        def batches(wanted: list[str]) -> Iterator[Any]:
            for whole in stored:
                batch = whole.select(wanted)
                batch.validate(full=True)  # or a damaged offset is followed
                yield batch

        yield from read_batches(path, reader.schema.names, is_wanted, batches)
