"""Rows in memory as JSONL files, so that they are checked, cached and resumed like any others."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import date, time
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gradgate.files import atomic_write, trying_to
from gradgate.options.base import checked_data
from gradgate.options.data import Data, Rows, is_a_source
from gradgate.options.wording import reworded
from gradgate.oracle.spec.errors import GradgateError


class RowFiles:
    """The temporary files for some options' rows. `names` has each file's option."""

    def __init__(self) -> None:
        self.names: dict[Path, str] = {}
        self._folder: TemporaryDirectory[str] | None = None

    def paths_of(self, name: str, data: Data, mixed: bool = False) -> tuple[Path, ...]:
        """An option's own paths, or else new files of its rows.

        If it is `mixed`, it may be a list of sources, each a path or rows.
        """
        if not isinstance(data, Rows):
            return tuple(data)
        if not (mixed and isinstance(data.rows, list | tuple) and any(map(is_a_source, data))):
            return (self._file_of(name, data.once(name)),)
        sources = ((f"{name}[{number}]", source) for number, source in enumerate(data))
        paths = (self.paths_of(label, checked_data(label, source)) for label, source in sources)
        return tuple(chain.from_iterable(paths))

    def _file_of(self, name: str, rows: Iterable[Any]) -> Path:
        """Write the rows to a file that is named after their digest."""
        writing, digest = f"write the rows of {name} to a temporary file", hashlib.sha256()
        with trying_to(writing):
            self._folder = self._folder or TemporaryDirectory(prefix="gradgate-")
            file = (draft := Path(self._folder.name, name)).open("wb")
        with file:
            for number, row in enumerate(rows, 1):  # whose own errors pass as they are
                digest.update(line := _line(row, name, number))
                with trying_to(writing):
                    file.write(line)
        option = name.partition("[")[0]
        path = draft.rename(draft.with_name(f"{option}-{digest.hexdigest()[:12]}.jsonl"))
        self.names[path] = name
        return path

    def naming_rows(self) -> AbstractContextManager[None]:
        """Have errors and warnings say "data, row 3" in place of a temporary file's line."""
        return reworded(self._with_report) if self.names else nullcontext()

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def _with_report(self, message: str) -> str:
        """Reword a message, and the file of skipped rows that it may end by naming."""
        if found := re.search(r"\n  and [\d,]+ more\. All are listed in (.+)\Z", message):
            report = Path(found[1])
            with suppress(GradgateError), atomic_write(report) as new, report.open("rb") as old:
                new.writelines(self._reworded(line.decode()).encode() for line in old)
        return self._reworded(message)

    def _reworded(self, message: str) -> str:
        for path, name in self.names.items():
            if str(path) in message:
                message = re.sub(r"(, |first in )line (?=\d)", r"\1row ", message)
                message = message.replace(str(path), name)
        return message


def _line(row: Any, name: str, number: int) -> bytes:
    """A row as a line of JSON. A string is a document."""
    try:
        if number == 1 and not isinstance(row, str | Mapping):  # a list would start a JSON array
            raise TypeError(f"a row must be a dict or a string, not {type(row).__name__}")
        text = json.dumps({"text": row} if isinstance(row, str) else row, default=_as_json)
    except (TypeError, ValueError, RecursionError) as error:
        raise GradgateError(f"{name}, row {number}: {error}.") from None
    return f"{text}\n".encode()


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if hasattr(value, "tolist"):  # an array, or one of NumPy's scalars
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}, which JSON cannot")
