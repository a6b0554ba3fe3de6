"""`gradgate export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gradgate.cli.options import AdapterOption, ChatTemplateOption, ModelOption, TokenizerOption
from gradgate.export.request import Base, Dtype, Format, Request
from gradgate.terminal import say


def export(
    model: ModelOption,
    out: Annotated[Path, Option(help="A new file or folder.")],
    adapter: AdapterOption = None,
    format: Annotated[
        Format | None, Option(help="Default: pth, gguf or entrenar by the suffix, else hf.")
    ] = None,
    dtype: Annotated[
        Dtype | None, Option(help="Default: the base's. Only GGUF takes q8_0.")
    ] = None,
    merge_onto: Annotated[
        Base | None,
        Option(help="The base as stored, or rounded to 4 bits. Default: as it was trained."),
    ] = None,
    chat_template: ChatTemplateOption = None,
    tokenizer: TokenizerOption = None,
) -> None:
    """Write a model for transformers, PEFT, RWKV's tools, llama.cpp or entrenar."""
    from gradgate.export.run import run_export

    request = Request(model, out, adapter, format, dtype, merge_onto, chat_template, tokenizer)
    say(run_export(request))
