"""The options for loading a trained model, evaluating it and generating with it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from gradgate.options import shared
from gradgate.options.base import Option, Options
from gradgate.oracle.spec.errors import GradgateError

TEXT_TOKENS = 200
REPLY_TOKENS = 1024
TEMPERATURE, TOP_P = 0.8, 0.95  # for a model that has no settings of its own
GPU_ROWS, CPU_ROWS = 256, 8  # samples that are drawn at once
_OWN = "Default: the model's, or"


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
    """How data is scored, or which tasks of lm-evaluation-harness are run."""

    batch_size: Annotated[
        int | None,
        Option(
            "Rows to score at once; it changes only the rounding. Default: 1, or for --tasks "
            "what suits the back end.",
            least=1,
        ),
    ] = None
    limit: Annotated[
        int | None,
        Option("Score only the first N examples, rows of a text, or documents of a task.", least=1),
    ] = None
    tasks: Annotated[
        tuple[str, ...] | None,
        Option(
            "Run these of lm-evaluation-harness: tasks, groups, quoted patterns or .yaml files.",
            metavar="NAME,...",
        ),
    ] = None
    include_path: Annotated[Path | None, Option("A folder of your own tasks' files.")] = None
    num_fewshot: Annotated[
        int | None, Option("Solved examples before each question. Default: the task's.", least=0)
    ] = None
    apply_chat_template: Annotated[
        bool, Option("Put a task's questions as a chat, as --chat-template does too.")
    ] = False
    thinking: Annotated[
        bool | None,
        Option(
            "Set that chat template's `enable_thinking`. Default: as the template has it.",
            flag="--thinking/--no-thinking",
        ),
    ] = None
    log_samples: Annotated[
        bool, Option("Add each of a task's prompts, answers and scores to --json.")
    ] = False
    confirm_run_unsafe_code: Annotated[
        bool, Option("Allow a task to run the code that the model writes.")
    ] = False


@dataclass(frozen=True, init=False)
class AnswerOptions(Options):
    """Which file of prompts is answered, and where."""

    data: Annotated[
        Path | None, Option(f"{shared.FILES} whose prompts are all answered, in --out.")
    ] = None
    out: Annotated[
        Path | None,
        Option(
            "The new file of JSON lines for the answers. After an interruption, the same command "
            "goes on.",
            metavar="FILE",
        ),
    ] = None
    columns: shared.ColumnsOption = None
    skip_bad_rows: shared.SkipBadRowsOption = False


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
    template_option: Annotated[
        tuple[str, ...] | None,
        Option(
            "Set a variable of the chat template, to JSON or else a string; may be repeated.",
            metavar="NAME=VALUE",
            verbatim=True,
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
    samples: Annotated[int, Option("Completions of each prompt.", least=1, most=2**20)] = 1
    temperature: Annotated[
        float | None,
        Option(
            f"Higher is more random; 0 always takes the likeliest token. {_OWN} {TEMPERATURE}.",
            least=0,
        ),
    ] = None
    top_p: Annotated[
        float | None,
        Option(
            "Sample from the likeliest tokens that together have this probability. "
            f"{_OWN} {TOP_P}.",
            above=0,
            most=1,
        ),
    ] = None
    sample_top_k: Annotated[
        int | None,
        Option(
            f"Sample from this many of the likeliest tokens; 0 is all. {_OWN} 0.",
            least=0,
            most=2**31 - 1,
        ),
    ] = None
    min_p: Annotated[
        float | None,
        Option(
            f"Sample from the tokens at least this many times as likely as the first. {_OWN} 0.",
            least=0,
            most=1,
        ),
    ] = None
    repetition_penalty: Annotated[
        float | None,
        Option(
            f"Weaken the logits of the prompt's and the sample's tokens by this factor. {_OWN} 1.",
            least=0.001,
            most=1000,
        ),
    ] = None
    presence_penalty: Annotated[
        float | None,
        Option(
            f"Take this from the logit of each token that has been sampled. {_OWN} 0.",
            least=-1000,
            most=1000,
        ),
    ] = None
    frequency_penalty: Annotated[
        float | None,
        Option(
            f"Take this from a token's logit for each time that it has been sampled. {_OWN} 0.",
            least=-1000,
            most=1000,
        ),
    ] = None
    stop: Annotated[
        tuple[str, ...] | None,
        Option("End a sample before this text; may be repeated.", metavar="TEXT", verbatim=True),
    ] = None
    stop_ids: Annotated[
        tuple[int, ...] | None,
        Option("End a sample at these tokens, besides the model's own.", metavar="N,...", least=0),
    ] = None
    seed: Annotated[
        int | None,
        Option("Makes the sample repeatable. Default: a new one.", least=0, most=math.inf),
    ] = None
    window: Annotated[
        int | None,
        Option(
            "How many of the latest tokens the model sees. Default: as it was trained, or all for "
            "RWKV-7 and for a .pth.",
            least=1,
        ),
    ] = None
    batch_size: Annotated[
        int | None,
        Option(
            "The most samples to draw at once; it changes only the rounding. Default: "
            f"{GPU_ROWS} on a GPU, else {CPU_ROWS}.",
            least=1,
            most=2**16,
        ),
    ] = None
    chat_template: shared.ChatTemplateOption = None
    tokenizer: shared.TokenizerOption = None

    def __init__(self, **given: Any) -> None:
        if "top_k" in given:  # as transformers calls it
            raise GradgateError("There is no option top_k; did you mean sample_top_k?")
        super().__init__(**given)
        if "" in (self.stop or ()):
            raise GradgateError("A --stop text must not be empty.")
        for pair in self.template_option or ():
            name, equals, _ = pair.partition("=")
            if not (equals and name.isidentifier()):
                raise GradgateError(f"--template-option must be NAME=VALUE, not {pair!r}.")
            if name in ("messages", "add_generation_prompt"):
                raise GradgateError(f"--template-option cannot set {name}, as the prompt does.")

    @property
    def template_variables(self) -> dict[str, Any]:
        pairs = (pair.partition("=") for pair in self.template_option or ())
        return {name: _template_value(value) for name, _, value in pairs}


def _template_value(text: str) -> Any:
    """Read JSON, or Python's True, False and None. Anything else is a string."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text
