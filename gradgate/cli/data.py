"""`gradgate data`."""

import json as jsonlib
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gradgate.options.inference import DataOptions
from gradgate.options.shared import ModelOption, RevisionOption
from gradgate.terminal import note, plural, printable, say

if TYPE_CHECKING:
    from gradgate.data.tokens.examples import Example, Examples
    from gradgate.tokenization.tokenizer import Tokenizer

SHOWN = 3


def data(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE", help="Files, folders, globs or hf: names, as for train."),
    ],
    model: ModelOption,
    options: DataOptions,
    revision: RevisionOption = None,
    json: Annotated[
        bool, Option("--json", help='Print a line {"input_ids", "trained"} for each example.')
    ] = False,
    limit: Annotated[
        int | None,
        Option(metavar="N", min=0, help=f"Examples to show. Default: {SHOWN}, or all with --json."),
    ] = None,
) -> None:
    """Check data, and show which of its tokens would be trained."""
    from gradgate.data.chat.fallbacks import name_of_form
    from gradgate.data.rows.files import find_files
    from gradgate.evaluation.reading import read_data
    from gradgate.models import read_description
    from gradgate.training.planning.reader import Stream
    from gradgate.training.summary import cuts

    reader, read = read_data(read_description(model, revision), find_files(files), options, [model])
    found = reader.as_examples(read)

    if json:
        for ids, trained in found.examples[:limit]:
            say(jsonlib.dumps({"input_ids": ids.tolist(), "trained": trained.tolist()}))
    else:
        _show(found.examples[: SHOWN if limit is None else limit], reader.tokenizer)

    tell = note if json else say
    tell(_counts(found.examples))
    if isinstance(read, Stream):
        tell("This is one stream of text: train holds out its tail and cuts it anew each epoch.")
        return
    tell(f"{cuts(found)}.")
    if found.examples.has_conversation and not reader.chat.is_own:
        form = name_of_form(reader.chat.fallback)
        tell(f"The model has no chat template, so conversations take {form}.")


def _show(examples: Sequence["Example"], tokenizer: "Tokenizer") -> None:
    """Print examples with their trained tokens in brackets, which show on blanks and in pipes."""
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    left, right = ("[[", "]]") if console.options.ascii_only else ("⟦", "⟧")
    for number, (ids, trained) in enumerate(examples, 1):
        counts = f"Example {number}: {ids.size:,} tokens, {left}{trained.size:,} trained{right}"
        console.print(Text(counts, "bold"))
        shown, positions = Text(), set(trained.tolist())
        tokens = ((at in positions, text) for at, text in enumerate(tokenizer.spell(ids)))
        for is_trained, run in groupby(tokens, lambda token: token[0]):
            text = printable("".join(text for _, text in run).replace("\0", "␀"))
            shown.append(*((f"{left}{text}{right}", "green") if is_trained else (text, "dim")))
        console.print(shown, end="\n" if shown.plain.endswith("\n") else "\n\n")


def _counts(examples: "Examples") -> str:
    totals = examples.totals
    sizes = " to ".join(f"{size:,}" for size in sorted({min(totals.sizes), max(totals.sizes)}))
    return (
        f"{plural(len(examples), 'example')} of {sizes} tokens; "
        f"{totals.trained:,} of the {totals.tokens:,} tokens are trained."
    )
