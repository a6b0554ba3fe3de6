"""`gradgate data`."""

import json as jsonlib
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gradgate.cli.options import (
    ChatTemplateOption,
    ColumnsOption,
    ModelOption,
    RevisionOption,
    SeqLenOption,
    SkipBadRowsOption,
    TokenizerOption,
)
from gradgate.terminal import note, printable, say

if TYPE_CHECKING:
    from gradgate.data.tokens.examples import Example, Examples
    from gradgate.tokenization.tokenizer import Tokenizer

SHOWN = 3


def data(
    files: Annotated[
        list[Path], Argument(metavar="FILE", help="Data files, folders or globs, as for train.")
    ],
    model: ModelOption,
    revision: RevisionOption = None,
    json: Annotated[
        bool, Option("--json", help='Print a line {"input_ids", "trained"} for each example.')
    ] = False,
    seq_len: SeqLenOption = None,
    limit: Annotated[
        int | None,
        Option(metavar="N", min=0, help=f"Examples to show. Default: {SHOWN}, or all with --json."),
    ] = None,
    columns: ColumnsOption = None,
    skip_bad_rows: SkipBadRowsOption = False,
    chat_template: ChatTemplateOption = None,
    tokenizer: TokenizerOption = None,
) -> None:
    """Check data, and show which of its tokens would be trained."""
    from gradgate.cli.data_summary import cuts
    from gradgate.cli.run_columns import columns_of_run
    from gradgate.data.chat.fallbacks import name_of_form
    from gradgate.data.rows.files import find_files
    from gradgate.models import read_description
    from gradgate.tokenization.tokenizer import tokenizer_for
    from gradgate.training.planning.reader import Reader, Stream

    source = read_description(model, revision)
    vocabulary = tokenizer_for(source, tokenizer)
    paths = find_files(files)
    if columns is None:
        columns = columns_of_run([model], paths, skip_bad_rows)
    reader = Reader(source, vocabulary, chat_template, columns, skip_bad_rows=skip_bad_rows)
    read = reader.read(paths, seq_len)
    found = reader.as_examples(read)

    if json:
        for ids, trained in found.examples[:limit]:
            say(jsonlib.dumps({"input_ids": ids.tolist(), "trained": trained.tolist()}))
    else:
        _show(found.examples[: SHOWN if limit is None else limit], vocabulary)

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
    """The brackets show what colour cannot: trained blanks, and anything in a file or a pipe."""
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
    from gradgate.cli.data_summary import plural

    totals = examples.totals
    sizes = " to ".join(f"{size:,}" for size in sorted({min(totals.sizes), max(totals.sizes)}))
    return (
        f"{plural(len(examples), 'example')} of {sizes} tokens; "
        f"{totals.trained:,} of the {totals.tokens:,} tokens are trained."
    )
