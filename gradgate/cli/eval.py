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
    """Measure a model's loss and perplexity on data, or its scores on standard tasks.

    The tokens that count are those that train would train: of a conversation, only the replies.
    """
    from gradgate.evaluation.request import check_request
    from gradgate.evaluation.scoring import score
    from gradgate.inference import LazyModel

    paths = [*(data or ()), *(files or ())]
    check_request(options, has_data=bool(paths))
    if options.tasks:
        from gradgate.evaluation.harness.tasks import run_tasks, table_of

        if options.log_samples and not json:
            raise GradgateError("--log-samples adds to the JSON; give --json.")
        results = run_tasks(LazyModel.of(loading), options)
        for row in (jsonlib.dumps(results) if json else table_of(results)).splitlines():
            say(row)
        return
    result, unit = score(LazyModel.of(loading), paths, options)
    line = "loss {loss:.4f}  perplexity {perplexity:.5g}  ({tokens:,} tokens in {scored})"
    say(
        jsonlib.dumps(result)
        if json
        else line.format(scored=plural(result["rows"], unit), **result)
    )
