"""Only `make crosscheck` runs this folder. Without one of the peers it fails and does not skip."""

import shutil
from importlib.util import find_spec

import pytest

from tests.crosscheck.llama_cpp import PROGRAMS

PEERS = (
    "torch",
    "transformers",
    "peft",
    "bitsandbytes",
    "trl",
    "datasets",
    "gguf",
    "lm_eval",
    "rwkv",
    "rwkv_x",
)

if missing := [name for name in PEERS if find_spec(name) is None]:
    raise pytest.UsageError(f"The cross-checks need {', '.join(missing)}; run make crosscheck.")
if missing := [name for name in (*PROGRAMS, "ollama") if shutil.which(name) is None]:
    raise pytest.UsageError(
        f"The cross-checks need {', '.join(missing)} on PATH; run make crosscheck."
    )
