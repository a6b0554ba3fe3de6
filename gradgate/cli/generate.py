"""`gradgate generate`."""

import sys
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

from typer import Option

from gradgate.backends import open_backend
from gradgate.cli.options import (
    BackendOption,
    ChunkOption,
    PrecisionOption,
    TokenizerOption,
    TopKOption,
)
from gradgate.terminal import note, printable


def generate(
    model: Annotated[Path, Option(help="A checkpoint, a run's folder or a .pth file.")],
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    tokens: Annotated[int, Option(min=1, max=sys.maxsize, help="The most to add.")] = 200,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens up to this.")] = 0.95,
    seed: Annotated[int | None, Option(min=0, help="Makes the sample repeatable.")] = None,
    window: Annotated[
        int | None,
        Option(min=1, help="Tokens that the model sees. Default: its training rows', or 512."),
    ] = None,
    tokenizer: TokenizerOption = None,
    chunk: ChunkOption = None,
    top_k: TopKOption = None,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "fast",
) -> None:
    """Continue a prompt, printing the text as it comes."""
    from gradgate.generation import DEFAULT_WINDOW, Sampler, continuation, encode_prompt
    from gradgate.sources import read_source
    from gradgate.tokenizer import tokenizer_for

    sampler = Sampler(temperature, top_p)
    source = read_source(model, chunk, top_k)
    vocabulary = tokenizer_for(source, tokenizer)
    ids = encode_prompt(prompt, vocabulary)
    window = window or source.seq_len or DEFAULT_WINDOW
    if len(ids) > window:
        note(f"The model sees only the last {window} of the prompt's tokens; see --window.")
    engine = open_backend(backend, precision).engine(source.config, source.weights)

    sampled = islice(continuation(engine, vocabulary, ids, sampler, window, seed), tokens)
    for text in chain([prompt], vocabulary.decode(sampled, ids), ["\n"]):
        print(printable(text), end="", flush=True)
