"""GGUF's types below 8 bits, which llama.cpp's own program computes."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gradgate.oracle.spec.errors import GradgateError

PROGRAM = "llama-quantize"


def check_llama_quantize(dtype: str) -> None:
    if not shutil.which(PROGRAM):
        raise GradgateError(
            f"--dtype {dtype} needs llama.cpp's {PROGRAM} on PATH: `conda install -c conda-forge "
            "llama.cpp` or `brew install llama.cpp` brings it. --dtype q8_0 needs nothing."
        )


@contextmanager
def quantizing(path: Path, dtype: str) -> Iterator[Path]:
    """Yield a temporary path for a dense GGUF file, from which `path` is then made."""
    with TemporaryDirectory(dir=path.parent.absolute()) as folder:
        yield (dense := Path(folder, path.name))
        done = subprocess.run(
            [PROGRAM, dense, path.absolute(), dtype],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    if done.returncode:
        said = " ".join(done.stdout.strip().splitlines()[-2:])
        raise GradgateError(f"{PROGRAM} failed with status {done.returncode}: {said}")
