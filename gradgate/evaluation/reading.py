"""Reading data for a trained model as `train` would, by default with its run's options."""

import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gradgate.data.rows.columns import parse_columns
from gradgate.data.rows.files import kind_of
from gradgate.data.rows.reading import first_row, rows_or_errors
from gradgate.models import Source
from gradgate.options.inference import DataOptions
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import tokenizer_for
from gradgate.training.batches.example_set import ExampleSet
from gradgate.training.config_file import options_of_run
from gradgate.training.planning.reader import Reader, Stream


def read_data(
    source: Source, files: Sequence[Path], options: DataOptions, origins: Sequence[str]
) -> tuple[Reader, Stream | ExampleSet]:
    """Read the files -> the reader and the data. `origins` name the adapter and the model."""
    run, columns = options_of_run(origins), options.columns
    if columns is None:
        columns = _if_needed(run.get("columns"), files, options.skip_bad_rows)
    reader = Reader(
        source,
        tokenizer_for(source, options.tokenizer),
        options.chat_template,
        columns,
        skip_bad_rows=options.skip_bad_rows,
        system=options.system,
        default_system=run.get("system"),
    )
    return reader, reader.read(files, options.seq_len)


def _if_needed(text: str | None, files: Sequence[Path], skip_bad_rows: bool) -> str | None:
    """A run's --columns, if the files need them."""
    if not (columns := parse_columns(text)):
        return None
    tables = (path for path in files if kind_of(path) == "rows")
    return text if any(_needs(path, columns, skip_bad_rows) for path in tables) else None


def _needs(path: Path, columns: Mapping[str, str], skip_bad_rows: bool) -> bool:
    """Whether the file has these columns, or at least is in no standard layout."""

    def starts_well(columns: Mapping[str, str] | None) -> bool:
        with suppress(GradgateError):
            return first_row(path, columns, skip_bad_rows) is not None
        return False

    if not starts_well(None):
        return True
    if starts_well(columns):  # but an optional column may be in no row
        with suppress(GradgateError), warnings.catch_warnings(action="ignore"):
            deque(rows_or_errors(path, columns), maxlen=0)
            return True
    return False
