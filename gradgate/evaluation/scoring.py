"""A model's loss and perplexity on data."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from gradgate.data.rows.files import find_held_out
from gradgate.data.tokens.tokenising import name_of
from gradgate.evaluation.reading import read_data
from gradgate.inference import LazyModel, losses_of, mean_loss
from gradgate.options.data import Data
from gradgate.options.inference import EvalOptions
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.errors import GradgateError
from gradgate.progress import bar
from gradgate.terminal import note
from gradgate.training.planning.capacity import Capacity
from gradgate.training.planning.reader import Stream
from gradgate.training.planning.sizing import within_memory
from gradgate.training.rows import RowFiles
from gradgate.training.summary import cuts


def score(model: LazyModel, data: Data, options: EvalOptions) -> tuple[dict[str, Any], str]:
    """Score the tokens that a run would train -> the results, and what their "rows" count."""
    batch_size = options.batch_size or 1
    with closing(RowFiles()) as rows:
        paths = find_held_out(rows.paths_of("data", data))
        name = rows.names.get(paths[0]) or name_of(paths)
        with rows.naming_rows():
            reader, read = read_data(model.source, paths, options, model.origins)
            found = reader.as_examples(read)
    if not (options.seq_len or isinstance(read, Stream)):
        fits = partial(Capacity(lambda: model.backend).scores, model.source.config)
        found = within_memory(found, reader.usual_length, lambda T: fits((batch_size, T)))
    dropped, truncated = found.examples.dropped, found.examples.truncated
    if dropped or truncated:
        note(f"In {name}, {cuts(found)}.")

    examples = found.examples[: options.limit]
    found = replace(found, examples=examples, padded=model.backend.name != "cpu")
    batches = _counted(found.each_once(batch_size), found.trained)
    loss = mean_loss(losses_of(model.engine, batches))
    if loss is None or not loss < math.log(1e308):
        raise GradgateError(f"The model's loss on {name} is {loss}; its weights have diverged.")
    result = {
        "loss": loss,
        "perplexity": math.exp(loss),
        "tokens": found.trained,
        "rows": len(found.examples),
        "seq_len": found.seq_len,
        "dropped": dropped,
        "truncated": truncated,
    }
    return result, "row" if isinstance(read, Stream) else "example"


def _counted(batches: Iterable[Batch], tokens: int) -> Iterator[Batch]:
    """Pass the batches on, behind a bar that counts their trained tokens."""
    done = 0
    with bar(tokens, transient=True) as update:
        for batch in batches:
            yield batch
            update(done := done + batch.trained, "tokens")
