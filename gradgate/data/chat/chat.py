"""A model's chat template with its tokenizer: renders conversations and encodes prompts."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from gradgate.data.chat import fallbacks
from gradgate.data.chat.contexts import Contexts
from gradgate.data.chat.escaping import Rendered
from gradgate.data.chat.literals import encode_around
from gradgate.data.chat.reasoning import has_reasoning
from gradgate.data.chat.renderer import Renderer
from gradgate.data.chat.replies import Span
from gradgate.data.chat.sandbox import Template
from gradgate.data.chat.structure import Structure
from gradgate.data.chat.tools import ToolSyntax
from gradgate.data.rows.messages import Conversation, Message, is_trained
from gradgate.formats.huggingface.tokenizer_config import chat_templates, named_tokens, templates_in
from gradgate.formats.row import RowError
from gradgate.formats.text import read_text
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.json_fields import Fields
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.tokenization.world import WORLD

if TYPE_CHECKING:  # a tokenising process starts much sooner without the readers of models
    from gradgate.models import Source

TOOLS_AS_TEXT = (
    "the chat template cannot write the tool use, so it is spelled out in plain turns; prompt the "
    "trained model in that form, which `gradgate data` shows"
)
TOKEN_AS_TEXT = (
    "a turn spells out a special token, which stays text there; give a conversation that is "
    'already rendered as a "text" row'
)
THINKING = "enable_thinking"  # the variable with which a template asks a model to reason
_STRUCTURES = 4096  # whose checks are cached


class UnusableTemplateError(RowError):
    """The error for a template that renders no conversation, so skipping rows cannot help."""


@dataclass(frozen=True)
class Rendering:
    """The text of one example, with the spans that are trained."""

    text: str
    trained: list[Span]
    literals: Sequence[Span] = ()  # spellings of control tokens that are only text
    remarks: Sequence[str] = ()  # what the user should know about it


class Chat:
    """A model's chat templates, by name as in a tokenizer_config.json, or else a fallback."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: Mapping[str, str],
        origin: str = "The chat template",
        tokens: Mapping[str, str] | None = None,
    ) -> None:
        self.is_own = bool(templates)
        self._tokenizer, self._origin = tokenizer, origin
        self.fallback = fallbacks.RWKV if tokenizer.definition == WORLD else fallbacks.PLAIN
        self._sources = dict(templates) or {"default": self.fallback}
        self._tokens = _default_tokens(tokenizer)
        if self.is_own:
            self._tokens |= tokens or {}
        self._variants: dict[str, _Variant] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_variants": {}}  # each process learns them anew

    @property
    def fingerprint(self) -> str:
        """A digest of all that decides a conversation's ids, the same in every process."""
        decisive = [self._tokenizer.fingerprint, self.is_own, self._sources, self._tokens]
        return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()

    @property
    def stop_ids(self) -> frozenset[int]:
        """The model's stop tokens, and the one with which the template ends a reply."""
        return self._tokenizer.stop_ids.union(self.end_markers)

    @cached_property
    def end_markers(self) -> list[int]:
        """The special tokens with which the template ends a reply."""
        special, ends = self._tokenizer.special, [end.lstrip() for end in self._ends]
        return [special[text] for end in ends for text in special if end.startswith(text)]

    @property
    def stop_texts(self) -> list[str]:
        """What ends a reply where the tokenizer has no special token for it."""
        special = tuple(self._tokenizer.special)
        return [end for end in self._ends if not end.lstrip().startswith(special)]

    @cached_property
    def reply_tags(self) -> frozenset[int]:
        """The special tokens that may mark the parts of a reply, such as reasoning or a call."""
        with suppress(RowError):
            renderer = self._variant("default").renderer
            header, source = renderer.delimiters.headers[0], "".join(self._sources.values())
            special = self._tokenizer.special.items()
            return frozenset(n for text, n in special if text in source and text not in header)
        return frozenset()

    @cached_property
    def _ends(self) -> list[str]:
        with suppress(RowError):
            return self._variant("default").renderer.delimiters.ends
        return []

    def prompt(self, messages: Sequence[Message], thinking: bool | None = None) -> list[int]:
        """The ids of the conversation so far, followed by the header of a reply.

        `thinking` switches reasoning on or off, where the template has such a switch.
        """
        variables = {} if thinking is None else {THINKING: thinking}
        try:
            return self.encode_prompt(Conversation(list(messages), variables=variables))
        except RowError as problem:
            raise GradgateError(f"Cannot make a prompt: {problem}.") from None

    def encode_prompt(
        self,
        conversation: Conversation,
        day: datetime | None = None,
        generation_prompt: bool = True,
    ) -> list[int]:
        """Like `prompt`, with tools and any variables, but raising a RowError."""
        variant = self._variant_for(conversation)
        written = variant.prompt(conversation, day, generation_prompt)
        literals = variant.renderer.escaper.literals(written)
        return encode_around(written.text, literals, self._tokenizer).tolist()

    def write_prompt(self, conversation: Conversation, generation_prompt: bool) -> str:
        """The text of `encode_prompt`."""
        return self._variant_for(conversation).prompt(conversation, None, generation_prompt).text

    def render(self, conversation: Conversation, day: datetime | None = None) -> list[Rendering]:
        """Render examples that train each reply once. `day` is the template's today."""
        if not self.is_own and not self._tokens["eos_token"]:
            raise UnusableTemplateError(
                "the model has no chat template, and its tokenizer no special token to end a "
                "reply with; give --chat-template"
            )
        return self._variant_for(conversation).render(conversation, day)

    def _variant_for(self, conversation: Conversation) -> "_Variant":
        """Choose the template. Calls without a list of tools take `tool_use` too."""
        if "tool_use" in self._sources and conversation.uses_tools:
            return self._variant("tool_use")
        return self._variant("default")

    def _variant(self, name: str) -> "_Variant":
        """Compile a template at first use, so that a broken one does not stop plain text."""
        if name not in self._sources:
            raise GradgateError(
                f"{self._origin} has the versions {', '.join(self._sources)} but no default; "
                "give --chat-template a file with one of them."
            )
        if name not in self._variants:
            template = Template(self._sources[name], self._origin, self._tokens)
            self._variants[name] = _Variant(Renderer(template, self._tokenizer, name == "tool_use"))
        return self._variants[name]


class _Variant:
    """One of a model's named templates, and what probing has shown about it."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self._check = lru_cache(_STRUCTURES)(self._checked)

    def prompt(
        self, conversation: Conversation, day: datetime | None, generation_prompt: bool
    ) -> Rendered:
        """The prompt for a reply, with the earlier turns in the form in which they are trained."""
        if not self.renderer.problem:
            conversation = self.renderer.reasoning.adapt(conversation)
            structure = Structure.of(conversation)
            structure.check_prompt(self.renderer, self._adapt_tools)
            conversation = self._adapt_tools(conversation)
        return self.renderer.write(_on_day(conversation, day), generation_prompt)

    def render(self, conversation: Conversation, day: datetime | None) -> list[Rendering]:
        if self.renderer.problem:
            raise UnusableTemplateError(self.renderer.problem)
        conversation = self._with_thinking(self.renderer.reasoning.adapt(conversation))
        structure = Structure.of(conversation)
        if isinstance(checked := self._check(structure), str):
            raise RowError(checked)
        conversation = _on_day(conversation, day)
        as_text = conversation.uses_tools and self._tool_syntax.spells_out(structure)
        contexts = Contexts(self.renderer, self._adapt_tools(conversation))
        renderings = []
        for written, trained in contexts.texts(is_append_only=checked):
            literals = self.renderer.escaper.literals(written)
            remarks = [TOOLS_AS_TEXT] * as_text + [TOKEN_AS_TEXT] * bool(literals)
            renderings.append(Rendering(written.text, trained, literals, remarks))
        return renderings

    def _with_thinking(self, conversation: Conversation) -> Conversation:
        """Switch reasoning on if any is trained, unless the row or the template is against it."""
        if not any(map(has_reasoning, filter(is_trained, conversation.messages))):
            return conversation
        thinking = replace(conversation, variables={THINKING: True, **conversation.variables})
        return conversation if isinstance(self._check(Structure.of(thinking)), str) else thinking

    def _checked(self, structure: Structure) -> bool | str:
        """Whether the template is append-only for this structure, or else why it garbles it."""
        try:
            return structure.checked(self.renderer, self._adapt_tools).is_append_only()
        except RowError as problem:
            return str(problem)

    def _adapt_tools(self, conversation: Conversation) -> Conversation:
        return self._tool_syntax.adapt(conversation) if conversation.uses_tools else conversation

    @cached_property
    def _tool_syntax(self) -> ToolSyntax:
        return ToolSyntax.of(self.renderer)


def _on_day(conversation: Conversation, day: datetime | None) -> Conversation:
    if not day:
        return conversation
    return replace(conversation, variables={"strftime_now": day.strftime, **conversation.variables})


def chat_for(source: "Source", tokenizer: Tokenizer, template: Path | None = None) -> Chat:
    """The template in the given file, else the model's own, else the fallback."""
    model_files = source.model_files
    tokens = named_tokens(model_files)
    if template is None:
        return Chat(tokenizer, chat_templates(model_files), "The model's chat template", tokens)
    return Chat(tokenizer, read_templates(template), str(template), tokens)


def read_templates(path: Path) -> dict[str, str]:
    """Read the templates in a Jinja file, or in a JSON file with a "chat_template"."""
    text = read_text(path)
    if path.suffix.lower() != ".json":
        return {"default": text}
    if templates := templates_in(Fields.parse(text, str(path))):
        return templates
    raise GradgateError(f'{path} has no "chat_template".')


def _default_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    texts = {number: text for text, number in tokenizer.special.items()}
    end = tokenizer.end_of_text
    return {
        "bos_token": "".join(texts.get(token, "") for token in tokenizer.start_of_text),
        "eos_token": "" if end is None else texts.get(end, ""),
    }
