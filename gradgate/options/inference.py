"""The options for loading a trained model, evaluating it and generating with it."""

import math
from dataclasses import dataclass
from typing import Annotated

from gradgate.options import shared
from gradgate.options.base import Option, Options

TEXT_TOKENS = 200
REPLY_TOKENS = 1024


@dataclass(frozen=True, init=False)
class SourceOptions(Options):
    """Which model to read."""

    model: shared.ModelOption
    revision: shared.RevisionOption = None
    adapter: shared.AdapterOption = None
    allow_other_base: shared.OtherBaseOption = False

    @property
    def origins(self) -> list[str]:
        """The adapter, if there is one, and the model, as they were named."""
        return [name for name in (self.adapter, self.model) if name]


@dataclass(frozen=True, init=False)
class LoadOptions(SourceOptions):
    """Which model to read, and how to run it."""

    quantize: shared.QuantizeOption = None
    chunk: shared.ChunkOption = None
    top_k: shared.TopKOption = None
    backend: shared.BackendOption = "auto"
    precision: shared.PrecisionOption = "fast"


@dataclass(frozen=True, init=False)
class DataOptions(Options):
    """How data becomes examples."""

    seq_len: Annotated[
        int | None,
        Option("The most tokens in a row. Default: as for train.", least=1, most=2**31 - 1),
    ] = None
    columns: shared.ColumnsOption = None
    skip_bad_rows: shared.SkipBadRowsOption = False
    chat_template: shared.ChatTemplateOption = None
    system: shared.SystemOption = None
    tokenizer: shared.TokenizerOption = None


@dataclass(frozen=True, init=False)
class EvalOptions(DataOptions):
    """How data is scored."""

    batch_size: Annotated[
        int, Option("Rows to score at once; it changes only the rounding.", least=1)
    ] = 1
    limit: Annotated[
        int | None, Option("Score only the first N examples, or rows of a text.", least=1)
    ] = None


@dataclass(frozen=True, init=False)
class GenerateOptions(Options):
    """How a prompt is laid out, and how the text after it is sampled."""

    system: shared.SystemOption = None
    chat: Annotated[
        bool | None,
        Option(
            "Reply to the prompt, or continue it. Default: reply if the model has a chat "
            "template or was trained on conversations.",
            flag="--chat/--raw",
        ),
    ] = None
    thinking: Annotated[
        bool | None,
        Option(
            "Ask for reasoning before the reply, or for none, if the chat template reads "
            "`enable_thinking`. Default: as the template has it.",
            flag="--thinking/--no-thinking",
        ),
    ] = None
    tokens: Annotated[
        int | None,
        Option(
            f"The most tokens to generate. Default: {TEXT_TOKENS}, or {REPLY_TOKENS:,} in a reply.",
            least=1,
            most=math.inf,
        ),
    ] = None
    temperature: Annotated[
        float, Option("Higher is more random; 0 always takes the likeliest token.", least=0)
    ] = 0.8
    top_p: Annotated[
        float,
        Option(
            "Sample from the likeliest tokens that together have this probability.", above=0, most=1
        ),
    ] = 0.95
    seed: Annotated[
        int | None,
        Option("Makes the sample repeatable. Default: a new one.", least=0, most=math.inf),
    ] = None
    window: Annotated[
        int | None,
        Option(
            "How many of the latest tokens the model sees. Default: as it was trained, or all for "
            "a .pth.",
            least=1,
        ),
    ] = None
    chat_template: shared.ChatTemplateOption = None
    tokenizer: shared.TokenizerOption = None
