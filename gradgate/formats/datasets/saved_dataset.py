"""The folders that `save_to_disk` of Hugging Face's `datasets` writes."""

from pathlib import Path

from gradgate.formats.row import DECODER, Object, RowError
from gradgate.formats.text import read_text
from gradgate.oracle.spec.errors import GradgateError

STATE, INFO, DICT = "state.json", "dataset_info.json", "dataset_dict.json"


def listed_in(folder: Path) -> list[Path] | None:
    """A Dataset's shards or a DatasetDict's splits, in order. None for any other folder.

    Whatever else lies there is not its data: `map` leaves its results, and an earlier save its
    shards.
    """
    if not any(folder.glob("*.arrow")) and not any(folder.glob(f"*/{STATE}")):
        return None
    if (index := folder / DICT).is_file() and not (folder / STATE).is_file():
        names = _read(index).get("splits")
    elif (index := folder / STATE).is_file() and "_data_files" in (state := _read(index)):
        if state.get("_indices_data_files"):
            raise GradgateError(f"{folder} is from an old version of datasets; save it again.")
        shards = state["_data_files"]
        is_listed = isinstance(shards, list) and all(isinstance(each, dict) for each in shards)
        names = [shard.get("filename") for shard in shards] if is_listed else None
    else:
        return None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise GradgateError(f"{index} does not list the data set's files; save it again.")
    present = {path.name for path in folder.iterdir()}
    if missing := [name for name in names if name not in present]:
        raise GradgateError(
            f"{index} lists {missing[0]!r}, which is not in {folder}; copy it again."
        )
    return [folder / name for name in names]


def _read(path: Path) -> Object:
    try:
        found = DECODER.decode(read_text(path))
    except (ValueError, RecursionError, RowError):
        raise GradgateError(f"{path} is not valid JSON; save the data set again.") from None
    return found if isinstance(found, dict) else {}
