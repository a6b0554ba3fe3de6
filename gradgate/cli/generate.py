"""`gradgate generate`."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated

from typer import Option

from gradgate.options.inference import GenerateOptions, LoadOptions
from gradgate.oracle.spec.errors import GradgateError
from gradgate.terminal import note, printable


def generate(
    loading: LoadOptions,
    options: GenerateOptions,
    prompt: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            help="A user's turn, or text to continue. Without it, a chat takes turns from stdin.",
        ),
    ] = None,
) -> None:
    """Chat with a model, or have it continue a text."""
    from gradgate.data.rows.messages import turn
    from gradgate.generation import Generator
    from gradgate.inference import LazyModel

    generator = Generator(model := LazyModel.of(loading), options)
    first = generator.encode(prompt or "")  # this finds a broken template before the weights load
    if not first.is_chat:
        _print(chain([prompt or ""], generator.stream(first)[0]))
        return
    _ = model.engine  # before anyone types
    turns = []
    for said in _typed_turns() if prompt is None else [prompt]:
        turns.append(turn("user", said))
        pieces, writer = generator.stream(generator.encode(turns))
        turns.append(turn("assistant", _print(pieces)))
        if not (options.tokens or writer.ended):
            note(f"The reply was cut off after {len(writer.ids):,} tokens; see --tokens.")


def _print(pieces: Iterable[str]) -> str:
    shown = []
    for piece in pieces:
        print(printable(piece), end="", flush=True)
        shown.append(piece)
    print(flush=True)
    return "".join(shown)


def _typed_turns() -> Iterator[str]:
    """Yield each line of stdin that is not blank."""
    if sys.stdin is None:
        raise GradgateError("There is no stdin to chat on; give --prompt.")
    on_terminal = sys.stdin.isatty()
    if on_terminal:
        note("Each line is a turn. Ctrl-D ends the chat.")
    while True:
        if on_terminal:
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError:
            raise GradgateError(f"The input is not valid {sys.stdin.encoding}.") from None
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")
