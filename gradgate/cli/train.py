"""`gradgate train`."""

import os
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from gradgate.backends import open_backend
from gradgate.cli.options import (
    MODELS,
    BackendOption,
    ChatTemplateOption,
    ChunkOption,
    PrecisionOption,
    QuantizeOption,
    TokenizerOption,
    TopKOption,
)
from gradgate.formats.run_folder import RunFolder
from gradgate.terminal import say
from gradgate.training.presets import DEFAULT_PRESET, PRESETS


def train(
    data: Annotated[
        Path | None, Option(help="Text, or rows as JSONL or JSON. Default: Python's manual.")
    ] = None,
    preset: Annotated[
        str | None, Option(help=f"Start from scratch: {', '.join(PRESETS)}. Default: the first.")
    ] = None,
    model: Annotated[str | None, Option(metavar="SOURCE", help=f"Start from {MODELS}.")] = None,
    out: Annotated[Path | None, Option(help="The run's folder. Default: runs/DATE-TIME.")] = None,
    lora_rank: Annotated[
        int | None, Option(min=0, help="Train an adapter, by default of rank 16. 0 trains all.")
    ] = None,
    lora_alpha: Annotated[
        float | None, Option(help="Scales it by alpha / rank. Default: 32.")
    ] = None,
    lora_targets: Annotated[
        str | None, Option(metavar="LIST", help="Default: q,k,v,o,gate,up,down.")
    ] = None,
    rank_stabilized: Annotated[
        bool, Option("--rank-stabilized", help="Divide alpha by the rank's square root instead.")
    ] = False,
    adapter: Annotated[
        str | None, Option(metavar="FOLDER", help="Go on training this PEFT adapter.")
    ] = None,
    quantize: QuantizeOption = None,
    recompute: Annotated[
        bool, Option("--recompute", help="Recompute every layer, even if fewer would do.")
    ] = False,
    memory_limit: Annotated[
        float | None,
        Option(metavar="GIB", help="The most to allocate on the GPU. Default: what is free."),
    ] = None,
    chat_template: ChatTemplateOption = None,
    tokenizer: TokenizerOption = None,
    chunk: ChunkOption = None,
    top_k: TopKOption = None,
    steps: Annotated[int | None, Option(help="Updates to make.")] = None,
    epochs: Annotated[float | None, Option(help="Passes over the data, instead of steps.")] = None,
    batch_size: Annotated[int | None, Option(help="Rows in a micro-batch.")] = None,
    accumulation_steps: Annotated[int | None, Option(help="Micro-batches in a step.")] = None,
    seq_len: Annotated[int | None, Option(help="The most tokens in a row.")] = None,
    lr: Annotated[float | None, Option(help="Peak learning rate; it ends at a tenth.")] = None,
    warmup_steps: Annotated[int | None, Option(help="Steps before the peak rate.")] = None,
    weight_decay: Annotated[float | None, Option(help="Of the large matrices.")] = None,
    seed: Annotated[int | None, Option(help="For the initial weights and the data order.")] = None,
    held_out_tokens: Annotated[
        int | None,
        Option(min=0, help="Tokens kept back at a text's end. Default: 5%, at most 65,536."),
    ] = None,
    eval_data: Annotated[Path | None, Option(help="A file for the held-out loss.")] = None,
    eval_every: Annotated[int | None, Option(help="Steps between held-out losses.")] = None,
    save_every: Annotated[int | None, Option(help="Steps between checkpoints.")] = None,
    log_every: Annotated[int, Option(min=1, help="Steps between lines, without a terminal.")] = 10,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "fast",
    deterministic: Annotated[
        bool, Option("--deterministic", help="Give the same bits on every card of this kind.")
    ] = False,
) -> None:
    """Pre-train a preset, or fine-tune a model: whole, with LoRA or with QLoRA."""
    if (preset or DEFAULT_PRESET).endswith("-tiny") and model is None and tokenizer is None:
        # Products this small gain nothing from threads, and on a busy machine they spend most
        # of their time waiting for each other. NumPy reads this when it is first imported.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from gradgate.cli.progress import follow, show_plan
    from gradgate.training.adaptation import LoraFlags
    from gradgate.training.data_plan import DataFlags
    from gradgate.training.loop import Trainer
    from gradgate.training.model_plan import ModelFlags
    from gradgate.training.plan import plan_run

    folder = RunFolder(out or Path("runs", time.strftime("%Y%m%d-%H%M%S")))
    lora = LoraFlags(lora_rank, lora_alpha, lora_targets, rank_stabilized or None)
    plan = plan_run(
        ModelFlags(
            preset, model, adapter, quantize, lora, tokenizer, chunk, top_k, recompute, memory_limit
        ),
        DataFlags(data, eval_data, chat_template, held_out_tokens, epochs),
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
    started = open_backend(backend, precision, tunes=not deterministic)
    show_plan(plan, started)
    follow(Trainer(plan, started, say).run(folder), plan.settings.steps, log_every)
    if folder.adapter_path.exists():
        say(f"The adapter is in {folder.adapter_path}, in PEFT's format.")
