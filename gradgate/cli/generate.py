"""`gradgate generate`."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated

from typer import Option

from gradgate.backends import open_backend
from gradgate.cli.options import (
    AdapterOption,
    BackendOption,
    ChatTemplateOption,
    ChunkOption,
    ModelOption,
    OtherBaseOption,
    PrecisionOption,
    QuantizeOption,
    RevisionOption,
    TokenizerOption,
    TopKOption,
)
from gradgate.oracle.spec.errors import GradgateError
from gradgate.terminal import note, printable

TEXT_TOKENS = 200
REPLY_TOKENS = 1024


def generate(
    model: ModelOption,
    prompt: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            help="A user's turn, or text to continue. Without it, a chat takes turns from stdin.",
        ),
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A chat's system message.")] = None,
    chat: Annotated[
        bool | None,
        Option(
            "--chat/--raw",
            help="Reply to the prompt, or continue it. Default: reply if the model has a chat "
            "template or was trained on conversations.",
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help=f"The most tokens to generate. Default: {TEXT_TOKENS}, or "
            f"{REPLY_TOKENS:,} in a reply.",
        ),
    ] = None,
    temperature: Annotated[
        float,
        Option(metavar="X", help="Higher is more random; 0 always takes the likeliest token."),
    ] = 0.8,
    top_p: Annotated[
        float,
        Option(
            metavar="X",
            help="Sample from the likeliest tokens that together have this probability.",
        ),
    ] = 0.95,
    seed: Annotated[
        int | None,
        Option(metavar="N", min=0, help="Makes the sample repeatable. Default: a new one."),
    ] = None,
    window: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="How many of the latest tokens the model sees. Default: as it was trained, "
            "or all for a .pth.",
        ),
    ] = None,
    revision: RevisionOption = None,
    adapter: AdapterOption = None,
    allow_other_base: OtherBaseOption = False,
    quantize: QuantizeOption = None,
    chat_template: ChatTemplateOption = None,
    tokenizer: TokenizerOption = None,
    chunk: ChunkOption = None,
    top_k: TopKOption = None,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "fast",
) -> None:
    """Chat with a model, or have it continue a text."""
    from gradgate.data.chat.chat import chat_for
    from gradgate.data.rows.messages import turn
    from gradgate.formats.huggingface.tokenizer_config import LEARNT_FALLBACK
    from gradgate.generation import Sampler, Writer, check_text, context_for, encode_prompt
    from gradgate.inference import default_window, frozen_engine
    from gradgate.models import read_source
    from gradgate.tokenization.tokenizer import tokenizer_for

    sampler = Sampler(temperature, top_p)
    check_text(f"{system}{prompt}")
    source = read_source(
        model,
        chunk,
        top_k,
        adapter=adapter,
        quantize=quantize,
        revision=revision,
        allow_other_base=allow_other_base,
    )
    vocabulary = tokenizer_for(source, tokenizer)
    template = chat_for(source, vocabulary, chat_template)
    if chat is None:
        chat = template.is_own or LEARNT_FALLBACK in source.companions
    if not chat and (system is not None or chat_template):
        flag = "--chat-template" if chat_template else "--system"
        raise GradgateError(f"{flag} is for a chat, but this would continue text; give --chat.")
    messages = [] if system is None else [turn("system", system)]
    # In a chat, this finds a broken template before the weights are read.
    first = [*messages, turn("user", prompt or "")]
    ids = template.prompt(first) if chat else encode_prompt(prompt or "", vocabulary)

    engine = frozen_engine(source, open_backend(backend, precision))
    context = context_for(engine, source.config, window or default_window(source))
    stop_ids = template.stop_ids if chat else vocabulary.stop_ids
    writer = Writer(context, vocabulary, sampler, stop_ids, seed)
    if not chat:
        _print(chain([prompt or ""], writer.text_after(ids, tokens or TEXT_TOKENS)))
        return
    for said in _typed_turns() if prompt is None else [prompt]:
        messages.append(turn("user", said))
        ids = template.prompt(messages)
        reply = _print(writer.reply_to(ids, tokens or REPLY_TOKENS, template.stop_texts))
        messages.append(turn("assistant", reply))
        if not (tokens or writer.ended):
            note(f"The reply was cut off after {REPLY_TOKENS:,} tokens; see --tokens.")


def _print(pieces: Iterable[str]) -> str:
    shown = []
    for piece in pieces:
        print(printable(piece), end="", flush=True)
        shown.append(piece)
    print(flush=True)
    return "".join(shown)


def _typed_turns() -> Iterator[str]:
    """Each line of stdin that is not blank."""
    from gradgate.generation import check_text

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
            check_text(line)
            yield line.rstrip("\r\n")
