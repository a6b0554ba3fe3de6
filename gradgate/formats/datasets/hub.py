"""Data sets on the Hugging Face Hub, as the Arrow files that `datasets` makes of them.

Offline, `datasets` gives whichever commit it cached last. So each commit and subset has a cache
folder of its own here, in which a list of the files spares later readings the network.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from gradgate.files import atomic_write, trying_to
from gradgate.oracle.spec.errors import GradgateError

_NAME = re.compile(
    r"hf:(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<subset>\w[^/:@]*))?"
    r"(?::(?P<split>\w[^/@]*))?(?:@(?P<revision>\w[\w./-]*))?"
)
_COMMIT = re.compile("[0-9a-f]{40}")
_WHOLE_SPLIT = re.compile(r"[\w.]+")
_TIMEOUT_S = 10
_ROWS_AT_ONCE = 1000


class _Name(NamedTuple):
    repository: str
    subset: str | None
    split: str | None
    revision: str | None


def is_on_hub(name: object) -> bool:
    return str(name).startswith("hf:")


def without_revision(name: Path) -> Path:
    return Path(str(name).partition("@")[0]) if is_on_hub(name) else name


def with_commit(name: Path) -> Path:
    """Add to a data set's name the commit that it means now. A path stays as it is."""
    return Path(f"{without_revision(name)}@{_commit(name)}") if is_on_hub(name) else name


def files_by_split(name: Path) -> dict[str, list[Path]]:
    """Download a data set unless it is cached -> the files of the named split, or of each."""
    repository, subset, split, _ = parts = _parsed(name)
    commit = _commit(name)
    folder = _cache_of(repository) / commit / (subset or "-")
    listing = folder / f"{quote(split or '-')}.json"
    with suppress(OSError, ValueError):
        listed = json.loads(listing.read_bytes())
        found = {key: [folder / file for file in files] for key, files in listed.items()}
        if all(path.is_file() for paths in found.values() for path in paths):
            return found
    if Path(repository).is_dir():
        raise GradgateError(
            f"datasets would read the folder {repository} in place of {name}; give that folder "
            "without hf:, or start from another."
        )
    with _asking_for(name):
        found = _load(parts._replace(revision=commit), folder)
    listed = {key: [str(path.relative_to(folder)) for path in found[key]] for key in found}
    _write(listing, json.dumps(listed))
    return found


def _parsed(name: Path) -> _Name:
    if not (found := _NAME.fullmatch(str(name))):
        raise GradgateError(
            f"{name} is not spelled as a data set on the Hub is: "
            "hf:OWNER/NAME[/SUBSET][:SPLIT][@REVISION]."
        )
    return _Name(**found.groupdict())


def _cache_of(repository: str) -> Path:
    try:
        from datasets import config
    except ImportError:
        raise GradgateError(
            f"Reading hf:{repository} needs datasets: install gradgate's extra datasets."
        ) from None
    return Path(config.HF_DATASETS_CACHE, "gradgate", repository).expanduser().absolute()


def _commit(name: Path) -> str:
    """Ask the Hub which commit the name means. If it fails, its last answer serves."""
    import huggingface_hub

    repository, _, _, revision = _parsed(name)
    last = _cache_of(repository) / "refs" / quote(revision or "main", safe="")
    if revision and _COMMIT.fullmatch(revision):
        return revision
    try:
        with _asking_for(name):
            info = huggingface_hub.dataset_info(repository, revision=revision, timeout=_TIMEOUT_S)
    except GradgateError:
        with suppress(OSError):
            return last.read_text()
        raise
    with suppress(GradgateError):  # the cache may be another user's
        _write(last, str(info.sha))
    return str(info.sha)


def _load(name: _Name, folder: Path) -> dict[str, list[Path]]:
    """Have `datasets` fill the folder. Only a slice, such as train[:1000], is copied."""
    from datasets import load_dataset
    from pyarrow import ipc

    repository, subset, split, commit = name
    loaded = load_dataset(
        repository,
        subset,
        split=split,
        revision=commit,
        cache_dir=str(folder),
        keep_in_memory=False,
    )
    if split and not _WHOLE_SPLIT.fullmatch(split):
        table, path = loaded.data.table, folder / f"{split}.arrow"
        with atomic_write(path) as file, ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table, _ROWS_AT_ONCE)
        return {split: [path]}
    return {
        str(key): [Path(file["filename"]) for file in rows.cache_files]
        for key, rows in ({split: loaded} if split else loaded).items()
    }


def _write(path: Path, text: str) -> None:
    with trying_to(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(text.encode())


@contextmanager
def _asking_for(name: Path) -> Iterator[None]:
    """Turn the errors of the Hub and of `datasets` into GradgateErrors of one line."""
    from huggingface_hub import errors

    repository, _, _, revision = _parsed(name)
    try:
        yield
    except Exception as error:  # of the HTTP library, pyarrow and each format's reader
        cause = error.__cause__ or error  # datasets wraps what it meets
        kinds = type(error), type(cause)
        if errors.GatedRepoError in kinds:
            reason = (
                f"it is gated; ask for access at https://huggingface.co/datasets/{repository}, "
                "then log in with `hf auth login` or set HF_TOKEN"
            )
        elif errors.RepositoryNotFoundError in kinds:
            reason = "it is not on the Hub; check its spelling, or set HF_TOKEN if it is private"
        elif errors.RevisionNotFoundError in kinds:
            reason = f"it has no branch, tag or commit {revision}"
        else:
            words = str(cause).partition("Example of usage")[0].split()
            reason = " ".join(words).rstrip(".") or type(cause).__name__
        raise GradgateError(f"Cannot load {name}: {reason}.") from error
