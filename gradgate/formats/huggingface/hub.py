"""A model's or an adapter's files: a local folder, or a repository on the Hugging Face Hub.

Files are downloaded one by one and not as a snapshot, so that a model can be described or refused
before any of its weights are fetched. A repository is spelled OWNER/NAME, and a `.pth` in it
OWNER/NAME/FILE.pth. Either may be followed by @REVISION.
"""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from gradgate.formats.text import read_text
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.json_fields import Fields

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"

_PTH = ".pth"
_HUB_NAME = re.compile(
    r"(?P<name>(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:(?:/\w[^/\\@\0]*)+\.pth)?)"
    r"(?:@(?P<revision>\w[\w./-]*))?",
    re.ASCII,
)
_FILE_SUFFIXES = (".pth", ".pt", ".bin", ".h5", ".safetensors", ".gguf", ".json")
_TIMEOUT_S = 10


class HubFile(NamedTuple):
    """A `.pth` from the Hub: its `path` in the cache, and its name with the commit."""

    path: Path
    address: str


class Folder:
    """A local folder. `name` is what the user called it, and `address` its absolute location."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)
        self.address = str(path.resolve())

    def __contains__(self, file: str) -> bool:
        path = self.path / file
        return path.exists() or path.is_symlink()  # a broken link is an error, not an absence

    def names(self, directory: str = "") -> list[str]:
        """The files directly in it or in one of its directories, as `fetch` takes them."""
        paths = (self.path / directory).glob("*")
        return sorted(path.relative_to(self.path).as_posix() for path in paths)

    def fetch(self, file: str) -> Path:
        return self.path / file

    def text(self, file: str) -> str:
        return read_text(self.fetch(file))

    def fields(self, file: str) -> Fields:
        return Fields.parse(self.text(file), str(Path(self.name, file)))


class _CachedRepository(Folder):
    """A repository's snapshot in the Hub's cache, for use offline."""

    def __init__(self, name: str, snapshot: Path) -> None:
        super().__init__(snapshot)
        self.name, self.address = name, f"{name}@{snapshot.name}"


class _Repository(Folder):
    """A repository on the Hub, whose files are downloaded on demand, all from one commit.

    The first is asked for by `revision`, so that the cache learns which commit a branch means.
    """

    def __init__(self, name: str, revision: str | None, files: set[str]) -> None:
        self.name, self._files, self._commit = name, files, revision
        if first := next((file for file in (CONFIG, ADAPTER_CONFIG) if file in files), None):
            self.path = self.fetch(first).parent
            self._commit = self.path.name
        self.address = at_revision(name, self._commit)

    def __contains__(self, file: str) -> bool:
        return file in self._files

    def names(self, directory: str = "") -> list[str]:
        return sorted(file for file in self._files if file.rpartition("/")[0] == directory)

    def fetch(self, file: str) -> Path:
        return _download(self.name, file, self._commit)


def is_hub_name(text: str) -> bool:
    """Whether it is spelled as on the Hub. Most mistyped paths are not, and so stay offline."""
    found = _HUB_NAME.fullmatch(text)
    return found is not None and not found["repository"].endswith(_FILE_SUFFIXES)


def split_revision(location: str) -> tuple[str, str | None]:
    """Split a Hub name from its revision, if it has one. A path stays whole."""
    found = None if os.path.exists(location) else _HUB_NAME.fullmatch(location)  # noqa: PTH110
    return (found["name"], found["revision"]) if found else (location, None)


def at_revision(name: str, revision: str | None) -> str:
    """The name with this branch, tag or commit in place of any that it has."""
    if revision is None:
        return name
    if os.path.exists(name) or not is_hub_name(name):  # noqa: PTH110, as Path's can raise
        raise GradgateError(f"--revision is for a model on the Hub, and {name} is not one.")
    if not is_hub_name(spelled := f"{split_revision(name)[0]}@{revision}"):
        raise GradgateError(f"--revision must be a branch, a tag or a commit, not {revision!r}.")
    return spelled


def pinned(source: str, revision: str | None = None) -> str:
    """Add to a Hub name the commit that it means now. A path stays as it is."""
    location = at_revision(source, revision)
    if os.path.exists(location) or not is_hub_name(location):  # noqa: PTH110
        return location
    return open_repository(location).address


def open_repository(location: str) -> Folder | HubFile:
    """Open a repository or download its `.pth`. If the Hub fails or lacks it, the cache serves."""
    import huggingface_hub

    name, revision = split_revision(location)
    repository, file = _split_file(name)
    try:
        failure = f"{location} does not exist here, and the Hugging Face Hub failed"
        with _asking_for(location, failure):
            info = huggingface_hub.model_info(repository, revision=revision, timeout=_TIMEOUT_S)
    except GradgateError:
        if cached := _cached(name, revision or "main"):
            return cached
        raise
    files = {sibling.rfilename for sibling in info.siblings or []}
    if pth := _chosen_pth(repository, file, files):
        path = _download(repository, pth, revision)
        commit = path.parents[pth.count("/")].name
        return HubFile(path, f"{name}@{commit}")
    return _Repository(repository, revision, files)


def _download(repository: str, file: str, revision: str | None) -> Path:
    import huggingface_hub

    with _asking_for(repository, f"Cannot download {file} of {repository}"):
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))


def _split_file(name: str) -> tuple[str, str]:
    """Split OWNER/NAME from the file that follows it, or from nothing."""
    parts = name.split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])


def _chosen_pth(repository: str, file: str, files: Collection[str]) -> str | None:
    """The `.pth` that was named, or else the only one of a repository that has no config."""
    if file in files:
        return file
    pths = sorted(name for name in files if name.endswith(_PTH))
    listed = f"give {repository}/FILE with one of {', '.join(pths)}"
    if file:
        raise GradgateError(f"{repository} has no {file}; {listed if pths else 'it has no .pth'}.")
    if CONFIG in files or ADAPTER_CONFIG in files or not pths:
        return None
    if len(pths) > 1:
        raise GradgateError(f"{repository} holds several .pth files; {listed}.")
    return pths[0]


def _cached(name: str, revision: str) -> Folder | HubFile | None:
    """What earlier downloads have left in the cache, which has no call that lists a snapshot."""
    import huggingface_hub

    repository, file = _split_file(name)
    root = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    ref = root / "refs" / revision
    snapshot = root / "snapshots" / (ref.read_text() if os.path.isfile(ref) else revision)  # noqa: PTH113, as Path's can raise
    if not os.path.isdir(snapshot):  # noqa: PTH112
        return None
    files = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")}
    if file and file not in files:
        return None
    if pth := _chosen_pth(repository, file, files):
        return HubFile(snapshot / pth, f"{name}@{snapshot.name}")
    return _CachedRepository(name, snapshot) if files & {CONFIG, ADAPTER_CONFIG} else None


@contextmanager
def _asking_for(location: str, failure: str) -> Iterator[None]:
    """Turn the errors of a request to the Hub into GradgateErrors."""
    from huggingface_hub import errors

    name, revision = split_revision(location)
    repository, _ = _split_file(name)
    try:
        yield
    except errors.GatedRepoError:
        raise GradgateError(
            f"{name} is gated; ask for access at https://huggingface.co/{repository}, then log in "
            "with `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise GradgateError(f"{name} has no branch, tag or commit {revision}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise GradgateError(
            f"{name} does not exist here or on the Hugging Face Hub; check its spelling, or set "
            "HF_TOKEN if it is private."
        ) from None
    except Exception as error:  # the HTTP library, and so its errors, differ between versions
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise GradgateError(
            f"{failure} ({reason or type(error).__name__}); check the name and the connection."
        ) from error
