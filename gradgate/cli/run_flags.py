"""The flags that describe a run. `train` and `plan` take them, and they are a config's keys."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gradgate.cli.options import (
    ADAPTERS,
    DATA,
    MODELS,
    BackendOption,
    ChatTemplateOption,
    ChunkOption,
    ColumnsOption,
    OtherBaseOption,
    PrecisionOption,
    QuantizeOption,
    RevisionOption,
    SkipBadRowsOption,
    TokenizerOption,
    TopKOption,
)
from gradgate.oracle.spec.config import Part
from gradgate.oracle.spec.lora import Lora
from gradgate.training.presets import DEFAULT_PRESET, PRESETS
from gradgate.training.settings import Settings

if TYPE_CHECKING:
    from gradgate.training.planning.data_plan import DataFlags
    from gradgate.training.planning.model_plan import ModelFlags

_SUITED = "Default: depends on the model."


def _flag(metavar: str, meaning: str, least: int | None = None) -> Any:
    return Option(metavar=metavar, help=meaning, min=least)


def _switch(meaning: str) -> Any:
    """It has a --no- form too, to override a config."""
    return Option(help=meaning, show_default=False)


@dataclass(frozen=True)
class RunFlags:
    """None leaves the choice to the model and the data."""

    config: Annotated[
        Path | None, _flag("FILE", "Read flags from this TOML file. Typed flags override it.")
    ] = None
    out: Annotated[
        Path | None,
        _flag("DIR", "The folder for checkpoints and metrics. Default: runs/DATE-TIME."),
    ] = None
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, with the flags saved there.")
    ] = False
    data: Annotated[
        list[Path] | None,
        _flag(
            "PATH", f"{DATA} to train on; may be repeated. Default for a preset: Python's manual."
        ),
    ] = None
    columns: ColumnsOption = None
    skip_bad_rows: SkipBadRowsOption = False
    pack: Annotated[
        bool | None,
        _switch("Fill each row with examples. Default: as far as leaves 100 steps in an epoch."),
    ] = None
    pack_len: Annotated[
        int | None,
        _flag("N", "Pack rows up to this many tokens; a longer example has its own row.", least=1),
    ] = None
    chat_template: ChatTemplateOption = None
    preset: Annotated[
        str | None,
        _flag(
            "NAME",
            f"Train this model from scratch: {', '.join(PRESETS)}. Default, without --model: "
            f"{DEFAULT_PRESET}.",
        ),
    ] = None
    model: Annotated[str | None, _flag("SOURCE", f"Fine-tune this model: {MODELS}.")] = None
    revision: RevisionOption = None
    tokenizer: TokenizerOption = None
    lora_rank: Annotated[
        int | None,
        _flag(
            "N",
            "Train only a LoRA adapter of this rank; 0 trains every weight. Default: "
            f"{Lora.rank} with --quantize or another LoRA flag, else 0.",
            least=0,
        ),
    ] = None
    lora_alpha: Annotated[
        float | None,
        _flag("X", f"Scale the adapter's output by alpha / rank. Default: {Lora.alpha:g}."),
    ] = None
    lora_targets: Annotated[
        str | None, _flag("LIST", "The projections to adapt, such as q,k,v,o. Default: all-linear.")
    ] = None
    rank_stabilized: Annotated[
        bool, _switch("Scale the adapter's output by alpha / sqrt(rank) instead.")
    ] = False
    train_tokens: Annotated[
        bool | None,
        _switch(
            "With an adapter, also train the embedding's and the head's rows for the data's "
            "special tokens. Default: those that the model has not learnt."
        ),
    ] = None
    adapter: Annotated[str | None, _flag("SOURCE", f"Go on training {ADAPTERS}.")] = None
    allow_other_base: OtherBaseOption = False
    quantize: QuantizeOption = None
    train_only: Annotated[
        Part | None,
        Option(help="Freeze RWKV, and train only a starting state or its attention blocks."),
    ] = None
    add_attention: Annotated[
        int | None, _flag("N", "Grow RWKV-7 into RWKV-X with this many attention blocks.")
    ] = None
    segment: Annotated[
        int | None, _flag("N", "Take RWKV-7's rows this many tokens at a time, to save memory.")
    ] = None
    chunk: ChunkOption = None
    top_k: TopKOption = None
    steps: Annotated[
        int | None,
        _flag(
            "N",
            "Optimiser steps to take. Default: one epoch; but on plain text, the preset's, or 500 "
            "to fine-tune RWKV.",
        ),
    ] = None
    epochs: Annotated[
        float | None, _flag("X", "Passes over the data, in place of --steps; may be a fraction.")
    ] = None
    batch_size: Annotated[
        int | None, _flag("N", f"Rows that one GPU takes at once: a micro-batch. {_SUITED}")
    ] = None
    accumulation_steps: Annotated[
        int | None,
        _flag("N", "Micro-batches that one GPU adds up for a step. Default: the preset's, or 1."),
    ] = None
    seq_len: Annotated[
        int | None,
        _flag(
            "N",
            "The most tokens in a row; longer examples are cut. Default: depends on the model and "
            "the data.",
        ),
    ] = None
    lr: Annotated[
        float | None,
        _flag("X", f"The peak learning rate, which falls to a tenth by the last step. {_SUITED}"),
    ] = None
    warmup_steps: Annotated[
        int | None, _flag("N", f"Steps in which the rate climbs to its peak. {_SUITED}")
    ] = None
    weight_decay: Annotated[
        float | None, _flag("X", f"AdamW's decay of the large matrices. {_SUITED}")
    ] = None
    seed: Annotated[
        int | None,
        _flag("N", f"Decides the initial weights and the data's order. Default: {Settings.seed}."),
    ] = None
    held_out_tokens: Annotated[
        int | None,
        _flag(
            "N",
            "Tokens at a text's end that are scored and never trained on. Default: 5%, at most "
            "65,536.",
            least=0,
        ),
    ] = None
    eval_data: Annotated[
        list[Path] | None,
        _flag(
            "PATH",
            f"{DATA} to score for the held-out loss; may be repeated. Default: a --data "
            "folder's validation split.",
        ),
    ] = None
    eval_seq_len: Annotated[
        int | None,
        _flag("N", "The most tokens in a row of --eval-data. Default: as for --seq-len.", least=1),
    ] = None
    eval_every: Annotated[
        int | None, _flag("N", f"Steps between held-out losses. Default: {Settings.eval_every}.")
    ] = None
    save_every: Annotated[
        int | None,
        _flag(
            "N",
            f"Steps between checkpoints, besides the last, the best, and one every 15 minutes. "
            f"Default: {Settings.save_every:,}.",
        ),
    ] = None
    keep: Annotated[
        int, _flag("N", "Keep this many of the newest checkpoints, besides the best.", least=1)
    ] = 3
    log_every: Annotated[
        int,
        _flag("N", "Steps between lines of progress, where the output is no terminal.", least=1),
    ] = 10
    tensorboard: Annotated[bool, _switch("Also write the metrics for TensorBoard.")] = False
    gpus: Annotated[
        int | None,
        _flag("N", "Train on this many GPUs here, each in a process (a rank) of mpirun.", least=1),
    ] = None
    ranks: Annotated[
        int | None,
        _flag(
            "N",
            "Give each step the rows of this many GPUs, however many really run. Default: those "
            "that run.",
            least=1,
        ),
    ] = None
    backend: BackendOption = "auto"
    precision: PrecisionOption = "fast"
    deterministic: Annotated[
        bool, _switch("Give the same bits on every card of one kind, at some cost in speed.")
    ] = False
    recompute: Annotated[
        bool,
        _switch(
            "Save memory by running every layer again in the backward pass. Default: only as many "
            "as it takes to fit."
        ),
    ] = False
    memory_limit: Annotated[
        float | None, _flag("GIB", "The most GiB to allocate on the GPU. Default: what is free.")
    ] = None

    def of_model(self) -> "ModelFlags":
        from gradgate.training.planning.adaptation import LoraFlags
        from gradgate.training.planning.model_plan import ModelFlags

        stabilized = self.rank_stabilized or None
        lora = LoraFlags(self.lora_rank, self.lora_alpha, self.lora_targets, stabilized)
        return ModelFlags(lora=lora, **self._shared_with(ModelFlags))

    def of_data(self) -> "DataFlags":
        from gradgate.training.planning.data_plan import DataFlags

        return DataFlags(**self._shared_with(DataFlags))

    def of_settings(self) -> dict[str, Any]:
        return self._shared_with(Settings)

    def _shared_with(self, other: type) -> dict[str, Any]:
        """The values that are set, of those that the other dataclass has too."""
        names = {field.name for field in fields(other)}
        return {name: v for name, v in vars(self).items() if name in names and v is not None}


def takes_run_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Have Typer see each of them in place of the command's `**values`."""
    *own, _ = inspect.signature(command).parameters.values()
    shared = inspect.signature(RunFlags).parameters.values()
    command.__dict__["__signature__"] = inspect.Signature([*own, *shared])
    command.__annotations__ |= RunFlags.__annotations__
    return command
