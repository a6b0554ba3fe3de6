"""The flags that describe a run. `train` and `plan` take them, and they are a config's keys."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gradgate.cli.options import (
    ADAPTERS,
    MODELS,
    BackendOption,
    ChatTemplateOption,
    ChunkOption,
    ColumnsOption,
    PrecisionOption,
    QuantizeOption,
    TokenizerOption,
    TopKOption,
)
from gradgate.training.presets import PRESETS
from gradgate.training.settings import Settings
from oracle.spec.config import Part

if TYPE_CHECKING:
    from gradgate.training.data_plan import DataFlags
    from gradgate.training.model_plan import ModelFlags


@dataclass(frozen=True)
class RunFlags:
    """None leaves the choice to the model and the data."""

    config: Annotated[
        Path | None, Option(metavar="FILE", help="These flags as TOML. Typed ones come first.")
    ] = None
    out: Annotated[Path | None, Option(help="The run's folder. Default: runs/DATE-TIME.")] = None
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, with the flags saved there.")
    ] = False
    data: Annotated[
        list[Path] | None,
        Option(
            metavar="PATH", help="A file, folder or glob; repeatable. Default: Python's manual."
        ),
    ] = None
    columns: ColumnsOption = None
    pack: Annotated[
        bool | None, Option(help="Put several examples in a row. Default: wherever possible.")
    ] = None
    chat_template: ChatTemplateOption = None
    preset: Annotated[
        str | None, Option(help=f"Start from scratch: {', '.join(PRESETS)}. Default: the first.")
    ] = None
    model: Annotated[str | None, Option(metavar="SOURCE", help=f"Start from {MODELS}.")] = None
    tokenizer: TokenizerOption = None
    lora_rank: Annotated[
        int | None, Option(min=0, help="Train an adapter, by default of rank 16. 0 trains all.")
    ] = None
    lora_alpha: Annotated[float | None, Option(help="Scales it by alpha / rank. Default: 32.")] = (
        None
    )
    lora_targets: Annotated[
        str | None, Option(metavar="LIST", help="Such as q,k,v,o. Default: all projections.")
    ] = None
    rank_stabilized: Annotated[
        bool, Option(help="Divide alpha by the rank's square root instead.")
    ] = False
    adapter: Annotated[str | None, Option(metavar="SOURCE", help=f"Go on training {ADAPTERS}.")] = (
        None
    )
    quantize: QuantizeOption = None
    train_only: Annotated[
        Part | None,
        Option(help="Freeze RWKV but for a starting state, or its attention blocks."),
    ] = None
    add_attention: Annotated[
        int | None,
        Option(metavar="N", help="Grow RWKV-7 into RWKV-X with this many attention blocks."),
    ] = None
    segment: Annotated[
        int | None,
        Option(metavar="N", help="Take RWKV-7's rows this many tokens at a time, to save memory."),
    ] = None
    chunk: ChunkOption = None
    top_k: TopKOption = None
    steps: Annotated[int | None, Option(help="Updates to make.")] = None
    epochs: Annotated[float | None, Option(help="Passes over the data, instead of steps.")] = None
    batch_size: Annotated[int | None, Option(help="Rows in a rank's micro-batch.")] = None
    accumulation_steps: Annotated[int | None, Option(help="Micro-batches in a rank's step.")] = None
    seq_len: Annotated[int | None, Option(help="The most tokens in a row.")] = None
    lr: Annotated[float | None, Option(help="Peak learning rate; it ends at a tenth.")] = None
    warmup_steps: Annotated[int | None, Option(help="Steps before the peak rate.")] = None
    weight_decay: Annotated[float | None, Option(help="Of the large matrices.")] = None
    seed: Annotated[int | None, Option(help="For the initial weights and the data order.")] = None
    held_out_tokens: Annotated[
        int | None,
        Option(min=0, help="Tokens kept back at a text's end. Default: 5%, at most 65,536."),
    ] = None
    eval_data: Annotated[
        list[Path] | None, Option(metavar="PATH", help="Like --data, for the held-out loss.")
    ] = None
    eval_every: Annotated[int | None, Option(help="Steps between held-out losses.")] = None
    save_every: Annotated[int | None, Option(help="Steps between checkpoints.")] = None
    keep: Annotated[int, Option(min=1, help="Newest checkpoints to keep, besides the best.")] = 3
    log_every: Annotated[int, Option(min=1, help="Steps between lines, without a terminal.")] = 10
    tensorboard: Annotated[bool, Option(help="Also write the metrics for TensorBoard.")] = False
    gpus: Annotated[
        int | None, Option(min=1, help="Start this many ranks on this machine, through mpirun.")
    ] = None
    ranks: Annotated[
        int | None,
        Option(min=1, help="Give a step the rows of so many ranks. Default: those that take it."),
    ] = None
    backend: BackendOption = "auto"
    precision: PrecisionOption = "fast"
    deterministic: Annotated[
        bool, Option(help="Give the same bits on every card of this kind.")
    ] = False
    recompute: Annotated[bool, Option(help="Recompute every layer, even if fewer would do.")] = (
        False
    )
    memory_limit: Annotated[
        float | None,
        Option(metavar="GIB", help="The most to allocate on the GPU. Default: what is free."),
    ] = None

    def of_model(self) -> "ModelFlags":
        from gradgate.training.adaptation import LoraFlags
        from gradgate.training.model_plan import ModelFlags

        stabilized = self.rank_stabilized or None
        lora = LoraFlags(self.lora_rank, self.lora_alpha, self.lora_targets, stabilized)
        return ModelFlags(lora=lora, **self._shared_with(ModelFlags))

    def of_data(self) -> "DataFlags":
        from gradgate.training.data_plan import DataFlags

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
