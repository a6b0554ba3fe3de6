"""`gradgate eval`."""

import json as jsonlib
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gradgate.options.inference import EvalOptions, LoadOptions
from gradgate.options.shared import FILES
from gradgate.oracle.spec.errors import GradgateError
from gradgate.terminal import plural, say


def evaluate(
    loading: LoadOptions,
    options: EvalOptions,
    files: Annotated[
        list[Path] | None, Argument(metavar="FILE", help="The same as --data.")
    ] = None,
    data: Annotated[
        list[Path] | None, Option(metavar="PATH", help=f"{FILES} to score; may be repeated.")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print the result as a JSON object.")] = False,
) -> None:
    """Measure a model's loss and perplexity on data.

    The tokens that count are those that train would train: of a conversation, only the replies.
    """
    from gradgate.evaluation.scoring import score
    from gradgate.inference import LazyModel

    if not (paths := [*(data or ()), *(files or ())]):
        raise GradgateError("Give a data file, as in: gradgate eval --model SOURCE --data FILE.")
    result, unit = score(LazyModel.of(loading), paths, options)
    line = "loss {loss:.4f}  perplexity {perplexity:.5g}  ({tokens:,} tokens in {scored})"
    say(
        jsonlib.dumps(result)
        if json
        else line.format(scored=plural(result["rows"], unit), **result)
    )
