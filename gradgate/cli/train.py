"""`gradgate train`."""

import os
import time
from pathlib import Path
from typing import Any

from typer import Context

from gradgate.cli.run_config import gather_flags
from gradgate.cli.run_flags import takes_run_flags
from gradgate.formats.run_folder import RunFolder
from gradgate.training.presets import DEFAULT_PRESET


@takes_run_flags
def train(context: Context, **values: Any) -> int:
    """Pre-train a preset, or fine-tune a model: whole, with LoRA or with QLoRA."""
    flags = gather_flags(context, values)
    tiny = (flags.preset or DEFAULT_PRESET).endswith("-tiny")
    if tiny and flags.model is None and flags.tokenizer is None:
        # Products this small gain nothing from threads, and on a busy machine they spend most
        # of their time waiting for each other. NumPy reads this when it is first imported.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from gradgate.cli.run import run_in

    path = flags.out or Path("runs", time.strftime("%Y%m%d-%H%M%S"))
    with RunFolder(path, flags.resume) as folder:
        return run_in(folder, flags)
