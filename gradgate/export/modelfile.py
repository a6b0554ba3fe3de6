"""Ollama's Modelfile for a GGUF file: the chat template in Go's language, and the stop tokens."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from gradgate.data.chat.renderer import Renderer
from gradgate.data.chat.sandbox import Template
from gradgate.data.rows.messages import Conversation, turn
from gradgate.export.go_template import go_template
from gradgate.export.prompt_form import SYSTEM, Clock, PromptForm, Render
from gradgate.export.text_side import TextSide
from gradgate.formats.row import RowError
from gradgate.oracle.spec.errors import GradgateError

MODELFILE = "Modelfile"
_OWN_PROMPTS = ("gemma4",)  # the architectures for which Ollama takes no template


def modelfile(
    name: str, text: TextSide, architecture: str, system: str | None = None
) -> str | None:
    """The Modelfile that goes beside the GGUF file `name`, unless its prompts would be wrong.

    A conversation without a system prompt gets `system`, as it did in training.
    """
    caveats = []
    if architecture in _OWN_PROMPTS:
        caveats.append(f"Ollama builds {architecture}'s prompts by itself, whatever the template.")
    try:
        template = _template(text, system, caveats) if text.templates else "{{ .Prompt }}"
    except GradgateError as reason:
        message = f"No Modelfile is written: Ollama cannot follow the chat template ({reason})."
        warnings.warn(message, stacklevel=2)
        return None
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)
    spellings = {number: token for token, number in text.tokenizer.special.items()}
    stops = [*(spellings[n] for n in text.stop_ids if n in spellings), *text.stop_texts]
    lines = [
        *(f"# {caveat}" for caveat in caveats),
        f"FROM {_quoted(f'./{name}')}",
        f'TEMPLATE """{template}"""',
        # The parser drops what is not printable. The GGUF file names such a token by its id.
        *(f"PARAMETER stop {_quoted(x)}" for x in stops if x.replace("\n", "").isprintable()),
    ]
    return "".join(f"{line}\n" for line in lines)


def _template(text: TextSide, system: str | None, caveats: list[str]) -> str:
    """The template in Go's language. `caveats` gains a line for each way in which it differs."""
    render = _renderer(text, system)
    try:
        render(SYSTEM, ["Hello"], str)
    except RowError:
        caveats.append("The chat template takes no system prompt, so Ollama will leave any out.")
        form = PromptForm.of(lambda _, texts, clock: render(None, texts, clock))
    else:
        form = PromptForm.of(render)

    bos = "".join(text.tokenizer.spell(text.tokenizer.start_of_text))  # which Ollama adds itself
    if not form.plain.only_question.startswith(bos):
        caveats.append(f"Ollama starts a prompt with {bos!r}, which the chat template does not.")
    plain, with_system = form.plain.without_start(bos), form.with_system.without_start(bos)
    return go_template(replace(form, plain=plain, with_system=with_system))


def _renderer(text: TextSide, default: str | None) -> Render:
    if "default" not in text.templates:
        raise RowError("it has no default version")
    template = Template(text.templates["default"], "The chat template", text.tokens)
    renderer = Renderer(template, text.tokenizer, needs_tools=False)

    def render(system: str | None, texts: Sequence[str], clock: Clock) -> str:
        turns = [turn("system", given)] if (given := system or default) else []
        turns += map(turn, cycle(("user", "assistant")), texts)
        conversation = Conversation(turns, variables={"strftime_now": clock})
        return renderer.render(conversation, generation_prompt=True)

    return render


def _quoted(value: str) -> str:
    """Quote a value for a Modelfile, which has no escapes."""
    quote = '"""' if '"' in value else '"'
    return f"{quote}{value}{quote}"
