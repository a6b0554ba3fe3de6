"""`gradgate train`."""

import os
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from gradgate.backends import open_backend
from gradgate.cli.options import (
    BackendOption,
    ChunkOption,
    PrecisionOption,
    TokenizerOption,
    TopKOption,
)
from gradgate.formats.run_folder import new_run_folder
from gradgate.terminal import say
from gradgate.training.presets import DEFAULT_PRESET, PRESETS


def train(
    data: Annotated[
        Path | None, Option(help='Text, or JSONL with "text" rows. Default: Python\'s manual.')
    ] = None,
    preset: Annotated[
        str | None, Option(help=f"Start from scratch: {', '.join(PRESETS)}. Default: the first.")
    ] = None,
    model: Annotated[
        Path | None, Option(help="Start from a .pth file, a checkpoint or a run's folder.")
    ] = None,
    out: Annotated[Path | None, Option(help="The run's folder. Default: runs/DATE-TIME.")] = None,
    tokenizer: TokenizerOption = None,
    chunk: ChunkOption = None,
    top_k: TopKOption = None,
    steps: Annotated[int | None, Option(help="Updates to make.")] = None,
    epochs: Annotated[float | None, Option(help="Passes over the data, instead of steps.")] = None,
    batch_size: Annotated[int | None, Option(help="Rows in a micro-batch.")] = None,
    accumulation_steps: Annotated[int | None, Option(help="Micro-batches in a step.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a row.")] = None,
    lr: Annotated[float | None, Option(help="Peak learning rate; it ends at a tenth.")] = None,
    warmup_steps: Annotated[int | None, Option(help="Steps before the peak rate.")] = None,
    weight_decay: Annotated[float | None, Option(help="Of the large matrices.")] = None,
    seed: Annotated[int | None, Option(help="For the initial weights and the data order.")] = None,
    held_out_tokens: Annotated[
        int | None,
        Option(min=0, help="Tokens kept back at the data's end. Default: 5%, at most 65,536."),
    ] = None,
    eval_every: Annotated[int | None, Option(help="Steps between held-out losses.")] = None,
    save_every: Annotated[int | None, Option(help="Steps between checkpoints.")] = None,
    log_every: Annotated[int, Option(min=1, help="Steps between lines, without a terminal.")] = 10,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "fast",
) -> None:
    """Train RWKV-7 or RWKV-X on text. What is not given comes from the preset."""
    if preset in (None, DEFAULT_PRESET) and model is None and tokenizer is None:
        # Products this small gain nothing from threads, and on a busy machine they spend most
        # of their time waiting for each other. NumPy reads this when it is first imported.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from gradgate.cli.progress import follow, show_plan
    from gradgate.training.loop import Trainer
    from gradgate.training.plan import plan_run

    with new_run_folder(out or Path("runs", time.strftime("%Y%m%d-%H%M%S"))) as folder:
        plan = plan_run(
            data=data,
            preset=preset,
            model=model,
            tokenizer=tokenizer,
            chunk=chunk,
            top_k=top_k,
            epochs=epochs,
            held_out_tokens=held_out_tokens,
            settings={
                "steps": steps,
                "batch_size": batch_size,
                "accumulation_steps": accumulation_steps,
                "seq_len": seq_len,
                "lr": lr,
                "warmup_steps": warmup_steps,
                "weight_decay": weight_decay,
                "seed": seed,
                "eval_every": eval_every,
                "save_every": save_every,
            },
        )
        started = open_backend(backend, precision)
        show_plan(plan, started)
        follow(Trainer(plan, started, say).run(folder), plan.settings.steps, log_every)
