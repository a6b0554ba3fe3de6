"""`gradgate generate`."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gradgate.options.base import flag_of
from gradgate.options.inference import AnswerOptions, GenerateOptions, LoadOptions
from gradgate.oracle.spec.errors import GradgateError
from gradgate.terminal import note, printable

if TYPE_CHECKING:
    from gradgate.generation import Completion, Generator
    from gradgate.generation.prompts import Prompt


def generate(
    loading: LoadOptions,
    options: GenerateOptions,
    answering: AnswerOptions,
    prompt: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            help="A user's turn, or text to continue. Without it, a chat takes turns from stdin.",
        ),
    ] = None,
) -> None:
    """Chat with a model, or have it continue a text or answer a file of prompts."""
    from gradgate.generation import Generator
    from gradgate.generation.answering import answer_file
    from gradgate.inference import LazyModel

    data, out = answering.data, answering.out
    if data and prompt is not None:
        raise GradgateError("Give either --prompt or --data, not both.")
    if data and not out:
        raise GradgateError("--data needs --out, the file for the answers.")
    if not data and (flags := [flag_of(name) for name in vars(answering)]):
        raise GradgateError(f"{flags[0]} is for --data, a file of prompts.")
    generator = Generator(LazyModel.of(loading), options)
    if data and out:
        answer_file(generator, data, out, answering, loading.precision)
        return
    first = generator.encoder.encode(prompt or "")  # this finds a broken template before loading
    start = "" if first.is_chat else prompt or ""
    if first.is_chat and prompt is None:
        _chat(generator)
    elif options.samples == 1:
        _stream(generator, first, start)
    else:
        found: dict[int, Completion] = {}
        generator.complete_each([first], found.__setitem__)
        for number in range(options.samples):
            note(f"Sample {number + 1}:")
            _print([start, found[number].text])


def _chat(generator: "Generator") -> None:
    from gradgate.data.rows.messages import turn

    if generator.options.samples > 1:
        raise GradgateError("A chat has one reply a turn; give --samples a --prompt or --data.")
    _ = generator.model.engine  # before anyone types
    turns = []
    for said in _typed_turns():
        turns.append(turn("user", said))
        prompt = generator.encoder.encode(turns, marks_history=True)
        turns.append(turn("assistant", _stream(generator, prompt)))


def _stream(generator: "Generator", prompt: "Prompt", start: str = "") -> str:
    """Print a sample as it is drawn, after `start`, and return all that was printed."""
    from gradgate.generation import Stream

    stream = Stream(generator.stream(prompt))
    text, done = _print(chain([start], stream)), stream.completion
    if done and prompt.is_chat and not (generator.options.tokens or done.stopped):
        note(f"The reply was cut off after {len(done.ids):,} tokens; see --tokens.")
    return text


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
