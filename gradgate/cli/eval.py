"""`gradgate eval`."""

import json as jsonlib
import math
from dataclasses import replace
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
    PrecisionOption,
    QuantizeOption,
    SeqLenOption,
    TokenizerOption,
    TopKOption,
)
from gradgate.terminal import note, say
from oracle.spec.errors import GradgateError


def evaluate(
    model: ModelOption,
    files: Annotated[
        list[Path] | None, Argument(metavar="FILE", help="The same as --data.")
    ] = None,
    data: Annotated[
        list[Path] | None, Option(metavar="PATH", help=f"{DATA} to score; may be repeated.")
    ] = None,
    columns: ColumnsOption = None,
    adapter: AdapterOption = None,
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
    from gradgate.data.files import find_files
    from gradgate.data.tokenising import name_of
    from gradgate.inference import frozen_engine, losses_of, mean_loss
    from gradgate.sources import read_source
    from gradgate.tokenizer import tokenizer_for
    from gradgate.training.reader import Reader, Stream

    if not (given := [*(data or ()), *(files or ())]):
        raise GradgateError("Give a data file, as in: gradgate eval --model SOURCE --data FILE.")
    source = read_source(model, chunk, top_k, adapter=adapter, quantize=quantize)
    reader = Reader(source, tokenizer_for(source, tokenizer), chat_template, columns)
    paths = find_files(given)
    read, name = reader.read(paths, seq_len), name_of(paths)
    found = reader.as_examples(read)
    dropped, truncated = found.examples.dropped, found.examples.truncated
    if dropped or truncated:
        note(f"In {name}, {cuts(found)}.")

    started = open_backend(backend, precision)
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
