"""`TrainConfig`: every option of a training run, declared once."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from gradgate.options import shared
from gradgate.options.base import Option, Options, flag_of
from gradgate.options.data import Data
from gradgate.options.shared import (
    DATA,
    DEVICE,
    EVALUATING,
    MODEL,
    MONITORING,
    OPTIMIZER,
    RUN,
    RWKV_X,
    STEPS,
    TUNING,
)
from gradgate.oracle.spec.config import MOST_LAYERS, Part
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import OptimizerName
from gradgate.training.presets import DEFAULT_PRESET, PRESETS
from gradgate.training.schedules import Schedule
from gradgate.training.settings import Settings

EXCLUSIVE = (("steps", "epochs"), ("preset", "model"), ("held_out", "held_out_tokens", "eval_data"))
SAMPLE_TOKENS = 64
_SUITED = "Default: depends on the model."


@dataclass(frozen=True, init=False)
class TrainConfig(Options):
    """The options of a run: the flags of `gradgate train`, with underscores.

    Each is checked on construction, and a bad one raises `GradgateError`. None leaves the choice
    to the model and the data. `data` and `eval_data` are a path, several, or an iterable of rows.
    """

    config: Annotated[
        Path | None, Option("Read flags from this TOML file. Typed flags override it.", RUN, "FILE")
    ] = None
    out: Annotated[
        Path | None,
        Option("The folder for checkpoints and metrics. Default: runs/DATE-TIME.", RUN, "DIR"),
    ] = None
    resume: Annotated[
        bool,
        Option(
            "Continue the run in --out, with its saved flags. More --steps or --epochs extend it.",
            RUN,
        ),
    ] = False

    data: Annotated[
        Data,
        Option(
            f"{shared.FILES} to train on; may be repeated. Default for a preset: Python's manual.",
            DATA,
        ),
    ] = ()
    data_weights: Annotated[
        tuple[float, ...] | None,
        Option(
            "Each --data's share of the mix, such as 3,1. Default: all the data, once an epoch.",
            DATA,
            "X,...",
            above=0,
        ),
    ] = None
    columns: shared.ColumnsOption = None
    skip_bad_rows: shared.SkipBadRowsOption = False
    pack: Annotated[
        bool | None,
        Option(
            "Put several examples in a row. Default: yes, as far as an epoch keeps 100 steps.", DATA
        ),
    ] = None
    pack_len: Annotated[
        int | None,
        Option(
            "Pack rows up to this many tokens; a longer example has its own row.", DATA, least=1
        ),
    ] = None
    chat_template: shared.ChatTemplateOption = None
    system: shared.SystemOption = None

    preset: Annotated[
        str | None,
        Option(
            f"Train this model from scratch: {', '.join(PRESETS)}. Default, without --model: "
            f"{DEFAULT_PRESET}.",
            MODEL,
            "NAME",
            choices=tuple(PRESETS),
        ),
    ] = None
    width: Annotated[
        int | None,
        Option(
            "Change the preset's width; its heads, MLP and --lr follow.", MODEL, least=1, most=8192
        ),
    ] = None
    layers: Annotated[
        int | None,
        Option("Change the preset's number of layers.", MODEL, least=1, most=MOST_LAYERS),
    ] = None
    model: Annotated[
        str | None, Option(f"Fine-tune this model: {shared.MODELS}.", MODEL, "SOURCE")
    ] = None
    revision: shared.RevisionOption = None
    tokenizer: shared.TokenizerOption = None
    add_tokens: Annotated[
        tuple[str, ...] | None,
        Option("New tokens to add and train, with commas between.", MODEL, "TEXT,..."),
    ] = None
    add_attention: Annotated[
        int | None, Option("Grow RWKV-7 into RWKV-X with this many attention blocks.", RWKV_X)
    ] = None
    chunk: shared.ChunkOption = None
    top_k: shared.TopKOption = None

    lora_rank: Annotated[
        int | None,
        Option(
            "Train only a LoRA adapter of this rank; 0 trains every weight. Default: "
            f"{Lora.rank} with --quantize or another LoRA flag, else 0.",
            TUNING,
            least=0,
        ),
    ] = None
    lora_alpha: Annotated[
        float | None,
        Option(
            f"Scale the adapter's output by alpha / rank. Default: {Lora.alpha:g}.", TUNING, above=0
        ),
    ] = None
    lora_targets: Annotated[
        str | None,
        Option("The projections to adapt, such as q,k,v,o. Default: all-linear.", TUNING, "LIST"),
    ] = None
    lora_dropout: Annotated[
        float | None,
        Option(
            "The share of the adapter's inputs to drop. Default: an --adapter's own, or 0.",
            TUNING,
            least=0,
            below=1,
        ),
    ] = None
    rank_stabilized: Annotated[
        bool, Option("Scale the adapter's output by alpha / sqrt(rank) instead.", TUNING)
    ] = False
    train_tokens: Annotated[
        bool | None,
        Option(
            "With an adapter, also train the embedding's and the head's rows for the data's "
            "special tokens. Default: those that the model has not learnt.",
            TUNING,
        ),
    ] = None
    train_embeddings: Annotated[
        bool, Option("With an adapter, also train all of the embedding and the head.", TUNING)
    ] = False
    adapter: Annotated[
        str | None, Option(f"Go on training {shared.ADAPTERS}.", TUNING, "SOURCE")
    ] = None
    allow_other_base: shared.OtherBaseOption = False
    quantize: shared.QuantizeOption = None
    train_only: Annotated[
        Part | None,
        Option("Freeze RWKV, and train only a starting state or its attention blocks.", TUNING),
    ] = None

    steps: Annotated[
        int | None,
        Option(
            "Optimiser steps to take. Default: one epoch; but on plain text, the preset's, or 500 "
            "to fine-tune RWKV.",
            STEPS,
            least=1,
        ),
    ] = None
    epochs: Annotated[
        float | None,
        Option(
            "Passes over the data, in place of --steps; may be a fraction.",
            STEPS,
            above=0,
            most=10**9,
        ),
    ] = None
    batch_size: Annotated[
        int | None,
        Option(f"Rows that one GPU takes at once: a micro-batch. {_SUITED}", STEPS, least=1),
    ] = None
    accumulation_steps: Annotated[
        int | None,
        Option(
            "Micro-batches that one GPU adds up for a step. Default: the preset's, or 1.",
            STEPS,
            least=1,
        ),
    ] = None
    seq_len: Annotated[
        int | None,
        Option(
            "The most tokens in a row; longer examples are cut. Default: depends on the model and "
            "the data.",
            STEPS,
            least=1,
        ),
    ] = None
    seed: Annotated[
        int | None,
        Option(
            f"Decides the initial weights, the data's order and dropout. Default: {Settings.seed}.",
            STEPS,
            least=0,
        ),
    ] = None

    optimizer: Annotated[
        OptimizerName | None,
        Option(
            "muon orthogonalises the updates of the layers' matrices, and leaves the rest to "
            f"AdamW. Default: the preset's, or {Settings.optimizer}.",
            OPTIMIZER,
        ),
    ] = None
    lr: Annotated[
        float | None,
        Option(
            f"The peak learning rate. {_SUITED}",
            OPTIMIZER,
            least=0,
        ),
    ] = None
    schedule: Annotated[
        Schedule | None,
        Option(
            "The learning rate after the warm-up; wsd stays, then falls linearly. Default: "
            f"{Settings.schedule}.",
            OPTIMIZER,
        ),
    ] = None
    final_lr: Annotated[
        float | None,
        Option("The last step's learning rate. Default: a tenth of --lr.", OPTIMIZER, least=0),
    ] = None
    warmup_steps: Annotated[
        int | None,
        Option(f"Steps in which the rate climbs to its peak. {_SUITED}", OPTIMIZER, least=0),
    ] = None
    decay_steps: Annotated[
        int | None,
        Option("Steps at the end in which wsd falls. Default: a fifth of all.", OPTIMIZER, least=1),
    ] = None
    betas: Annotated[
        tuple[float, float] | None,
        Option(f"AdamW's betas, as in 0.9,0.99. {_SUITED}", OPTIMIZER, "X,X", least=0, below=1),
    ] = None
    max_grad_norm: Annotated[
        float | None,
        Option(
            f"Clip the gradient to this norm; 0 never clips. Default: {Settings.max_grad_norm:g}.",
            OPTIMIZER,
            least=0,
        ),
    ] = None
    weight_decay: Annotated[
        float | None, Option(f"The decay of the large matrices. {_SUITED}", OPTIMIZER, least=0)
    ] = None

    held_out: Annotated[
        float | None,
        Option(
            "The fraction of the data that is scored and never trained on, such as 0.05.",
            EVALUATING,
            "FRACTION",
            above=0,
            below=1,
        ),
    ] = None
    held_out_tokens: Annotated[
        int | None,
        Option(
            "Tokens at a text's end that are scored and never trained on. Default: 5%, at most "
            "65,536.",
            EVALUATING,
            least=0,
        ),
    ] = None
    eval_data: Annotated[
        Data,
        Option(
            f"{shared.FILES} to score for the held-out loss; may be repeated. Default: a --data "
            "folder's validation split.",
            EVALUATING,
        ),
    ] = ()
    eval_seq_len: Annotated[
        int | None,
        Option(
            "The most tokens in a held-out row. Default: as for --seq-len.",
            EVALUATING,
            least=1,
        ),
    ] = None
    eval_every: Annotated[
        int | None,
        Option(
            f"Steps between held-out losses and samples. Default: {Settings.eval_every}.",
            EVALUATING,
            least=1,
        ),
    ] = None
    sample_prompts: Annotated[
        tuple[str, ...] | None,
        Option(
            "Print a sample after this prompt at each evaluation; may be repeated.",
            EVALUATING,
            "TEXT",
            verbatim=True,
        ),
    ] = None
    sample_tokens: Annotated[
        int | None,
        Option(f"The most tokens in such a sample. Default: {SAMPLE_TOKENS}.", EVALUATING, least=1),
    ] = None

    save_every: Annotated[
        int | None,
        Option(
            "Steps between checkpoints, besides the last, the best, and one every 15 minutes. "
            f"Default: {Settings.save_every:,}.",
            MONITORING,
            least=1,
        ),
    ] = None
    keep: Annotated[
        int,
        Option("Keep this many of the newest checkpoints, besides the best.", MONITORING, least=1),
    ] = 3
    audit_every: Annotated[
        int | None,
        Option(
            "Steps between checks of a real step against the oracle; 0 checks only the first. "
            "Default: as often as costs under 1% of the time.",
            MONITORING,
            least=0,
        ),
    ] = None
    log_every: Annotated[
        int, Option("Steps between lines of progress, where no bar is shown.", MONITORING, least=1)
    ] = 10
    tensorboard: Annotated[bool, Option("Also write the metrics for TensorBoard.", MONITORING)] = (
        False
    )
    wandb: Annotated[
        bool, Option("Also log the metrics to Weights & Biases, in $WANDB_PROJECT.", MONITORING)
    ] = False

    gpus: Annotated[
        int | None,
        Option(
            "Train on this many GPUs here, each in a process (a rank) of mpirun.", DEVICE, least=1
        ),
    ] = None
    ranks: Annotated[
        int | None,
        Option(
            "Give each step the rows of this many GPUs, however many really run. Default: those "
            "that run.",
            DEVICE,
            least=1,
        ),
    ] = None
    backend: shared.BackendOption = "auto"
    precision: shared.PrecisionOption = "fast"
    deterministic: Annotated[
        bool, Option("Give the same bits on every GPU of one kind, at some cost in speed.", DEVICE)
    ] = False
    recompute: Annotated[
        bool,
        Option(
            "Save memory by running every layer again in the backward pass. Default: only as many "
            "as it takes to fit.",
            DEVICE,
        ),
    ] = False
    segment: Annotated[
        int | None, Option("Take RWKV-7's rows this many tokens at a time, to save memory.", DEVICE)
    ] = None
    memory_limit: Annotated[
        float | None,
        Option(
            "The most GiB to allocate on the GPU. Default: what is free.", DEVICE, "GIB", above=0
        ),
    ] = None

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        for names in EXCLUSIVE:
            if len(flags := [flag_of(name) for name in names if name in vars(self)]) > 1:
                raise GradgateError("Give either {} or {}, not both.".format(*flags))
        if not all(text.strip() and text.isprintable() for text in self.add_tokens or ()):
            raise GradgateError(f"Each of --add-tokens must be visible text: {self.add_tokens}.")


# For `help` and for an editor's or a notebook's completions.
TrainConfig.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [parameter.replace(annotation=parameter.empty) for parameter in TrainConfig.parameters()]
)
