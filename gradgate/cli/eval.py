"""`gradgate eval`."""

import json as jsonlib
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gradgate.backends import open_backend
from gradgate.cli.options import (
    DATA,
    AdapterOption,
    BackendOption,
    ChatTemplateOption,
    ChunkOption,
    ColumnsOption,
    ModelOption,
    OtherBaseOption,
    PrecisionOption,
    QuantizeOption,
    RevisionOption,
    SeqLenOption,
    SkipBadRowsOption,
    TokenizerOption,
    TopKOption,
)
from gradgate.oracle.spec.errors import GradgateError
from gradgate.terminal import note, say


def evaluate(
    model: ModelOption,
    files: Annotated[
        list[Path] | None, Argument(metavar="FILE", help="The same as --data.")
    ] = None,
    data: Annotated[
        list[Path] | None, Option(metavar="PATH", help=f"{DATA} to score; may be repeated.")
    ] = None,
    columns: ColumnsOption = None,
    skip_bad_rows: SkipBadRowsOption = False,
    revision: RevisionOption = None,
    adapter: AdapterOption = None,
    allow_other_base: OtherBaseOption = False,
    quantize: QuantizeOption = None,
    seq_len: SeqLenOption = None,
    batch_size: Annotated[
        int, Option(metavar="N", min=1, help="Rows to score at once; it changes only the rounding.")
    ] = 1,
    limit: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Score only the first N examples, or rows of a text."),
    ] = None,
    json: Annotated[bool, Option("--json", help="Print the result as a JSON object.")] = False,
    chat_template: ChatTemplateOption = None,
    tokenizer: TokenizerOption = None,
    chunk: ChunkOption = None,
    top_k: TopKOption = None,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "fast",
) -> None:
    """Measure a model's loss and perplexity on data.

    The tokens that count are those that train would train: of a conversation, only the replies.
    """
    from gradgate.cli.data_summary import cuts, plural
    from gradgate.cli.progress import counted
    from gradgate.cli.run_columns import columns_of_run
    from gradgate.data.rows.files import find_held_out
    from gradgate.data.tokens.tokenising import name_of
    from gradgate.inference import frozen_engine, losses_of, mean_loss
    from gradgate.models import read_source
    from gradgate.tokenization.tokenizer import tokenizer_for
    from gradgate.training.planning.capacity import Capacity
    from gradgate.training.planning.reader import Reader, Stream
    from gradgate.training.planning.sizing import within_memory

    if not (given := [*(data or ()), *(files or ())]):
        raise GradgateError("Give a data file, as in: gradgate eval --model SOURCE --data FILE.")
    source = read_source(
        model,
        chunk,
        top_k,
        adapter=adapter,
        quantize=quantize,
        revision=revision,
        allow_other_base=allow_other_base,
    )
    vocabulary, paths = tokenizer_for(source, tokenizer), find_held_out(given)
    if columns is None:
        columns = columns_of_run([adapter, model], paths, skip_bad_rows)
    reader = Reader(source, vocabulary, chat_template, columns, skip_bad_rows=skip_bad_rows)
    read, name = reader.read(paths, seq_len), name_of(paths)
    found, started = reader.as_examples(read), open_backend(backend, precision)
    if not (seq_len or isinstance(read, Stream)):
        fits = partial(Capacity(lambda: started).scores, source.config)
        found = within_memory(found, reader.usual_length, lambda T: fits((batch_size, T)))
    dropped, truncated = found.examples.dropped, found.examples.truncated
    if dropped or truncated:
        note(f"In {name}, {cuts(found)}.")

    found = replace(found, examples=found.examples[:limit], padded=started.name != "cpu")
    batches = counted(found.each_once(batch_size), found.trained)
    loss = mean_loss(losses_of(frozen_engine(source, started), batches))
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
    scored = plural(len(found.examples), "row" if isinstance(read, Stream) else "example")
    line = "loss {loss:.4f}  perplexity {perplexity:.5g}  ({tokens:,} tokens in {scored})"
    say(jsonlib.dumps(result) if json else line.format(scored=scored, **result))
