"""Keeps results on disk for as long as the sources that decide them stay the same."""

import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gradgate.gpu.runtimes.binaries import load_or_build
from gradgate.gpu.sources import KERNELS, cache_folder, digest

Result = TypeVar("Result")


def cached(key: Sequence[str], function: Callable[..., Result], *arguments: Any) -> Result:
    """The function's result, which is computed only if none is stored under this key."""

    def build(file: Path) -> None:
        file.write_bytes(pickle.dumps(function(*arguments)))

    stored = cache_folder("mutants") / digest(*key)
    return load_or_build(stored, build, lambda file: pickle.loads(file.read_bytes()), keep=True)


def gate_digest() -> str:
    """A hash of all the code that decides the gate's verdicts."""
    folders = (KERNELS.parents[1] / name for name in ("gpu", "oracle", "parity"))
    files = sorted(file for folder in folders for file in folder.rglob("*"))
    code = (file for file in files if file.suffix in (".py", ".cu", ".cuh", ".h"))
    return digest(*(file.read_text("utf-8") for file in code))
