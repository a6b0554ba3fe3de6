"""Resolving a model's path or name to a file, a folder or a repository on the Hub."""

import os
from pathlib import Path

from gradgate.formats.huggingface.hub import Folder, HubFile, is_hub_name, open_repository
from gradgate.formats.native.checkpoint import newest_intact
from gradgate.formats.native.run_folder import checkpoints_in
from gradgate.oracle.spec.errors import GradgateError

Location = str | os.PathLike[str]


def locate(source: Location) -> Path | Folder | HubFile:
    """Find a model's file, or its folder of Hugging Face files. A local path beats the Hub."""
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
    return newest_intact(saved) if saved else Folder(path)


def is_gone(source: str) -> bool:
    """Whether it is neither an existing path nor spelled like a name on the Hub."""
    return not (os.path.exists(source) or is_hub_name(source))  # noqa: PTH110, as Path's can raise


def locate_adapter(adapter: Location) -> Path | Folder:
    if is_gone(os.fspath(adapter)):
        raise GradgateError(f"The adapter {adapter} does not exist; give its path or its Hub name.")
    place = locate(adapter)
    return place.path if isinstance(place, HubFile) else place
