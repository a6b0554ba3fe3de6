"""Only `make crosscheck` runs this folder. Without one of the peers it fails and does not skip."""

from importlib.util import find_spec

import pytest

PEERS = ("torch", "transformers", "peft", "bitsandbytes", "trl")

if missing := [name for name in PEERS if find_spec(name) is None]:
    raise pytest.UsageError(f"The cross-checks need {', '.join(missing)}; run make crosscheck.")
