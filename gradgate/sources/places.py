"""From what the user typed to a file, a folder or a repository on the Hub."""

import os
from pathlib import Path

from gradgate.files import trying_to
from gradgate.formats.checkpoint import newest_sound
from gradgate.formats.hub import ADAPTER_CONFIG, Folder, is_hub_name, open_repository
from gradgate.formats.run_folder import ADAPTER, checkpoints_in
from oracle.spec.errors import GradgateError

Location = str | os.PathLike[str]


def locate(source: Location) -> Path | Folder:
    """A model's file, or its folder of Hugging Face files. What is here comes before the Hub."""
    path = Path(source)
    if not os.path.exists(source):  # noqa: PTH110, as a Path takes "" for "."
        if is_hub_name(name := os.fspath(source)):
            return open_repository(name)
        raise GradgateError(
            f"{source} does not exist; a model is a Hugging Face folder, a name such as "
            "Qwen/Qwen3-4B, a .pth file, a checkpoint or a run's folder."
        )
    if not path.is_dir():
        return path
    saved = checkpoints_in(path)
    return newest_sound(saved) if saved else Folder(path)


def is_gone(source: str) -> bool:
    """Neither here nor, by its spelling, on the Hub."""
    return not (os.path.exists(source) or is_hub_name(source))  # noqa: PTH110, as Path's can raise


def locate_adapter(adapter: Location) -> Folder:
    """A run's folder stands for the adapter in it."""
    path = Path(adapter)
    with trying_to(f"read {adapter}"):
        if path.is_dir():
            inner = Folder(path / ADAPTER)
            return inner if ADAPTER_CONFIG in inner and checkpoints_in(path) else Folder(path)
    if is_hub_name(name := os.fspath(adapter)):
        return open_repository(name)
    raise GradgateError(f"The adapter {adapter} does not exist; give its path or its Hub name.")
