"""A model's chat template and tokenizer together: conversations to text, prompts to ids."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from gradgate.data.chat import fallbacks, reasoning
from gradgate.data.chat.contexts import Contexts
from gradgate.data.chat.layout import Layout
from gradgate.data.chat.literals import encode_around
from gradgate.data.chat.outline import Outline
from gradgate.data.chat.replies import Span
from gradgate.data.chat.sandbox import Template
from gradgate.data.chat.tools import ToolSyntax
from gradgate.data.rows.messages import Conversation, Message
from gradgate.formats.huggingface.tokenizer_config import chat_templates, named_tokens, templates_in
from gradgate.formats.json_file import Fields
from gradgate.formats.row import RowError
from gradgate.formats.text import read_text
from gradgate.oracle.spec.errors import GradgateError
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
_OUTLINES = 4096  # whose verdicts are kept


class UnusableTemplateError(RowError):
    """No conversation can be rendered, so it does not help to skip this one."""


@dataclass(frozen=True)
class Rendering:
    """The text of one example."""

    text: str
    trained: list[Span]
    literals: Sequence[Span] = ()  # spellings of control tokens that are only text
    remarks: Sequence[str] = ()  # what the user should know about it


class Chat:
    """`templates` are by name, as in a tokenizer_config.json. Without any, `fallback` is used."""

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
        self._versions: dict[str, _Version] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_versions": {}}  # each process learns them anew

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
    def _ends(self) -> list[str]:
        with suppress(RowError):
            return self._version("default").layout.frame.ends
        return []

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The conversation so far, followed by the header of a reply."""
        layout = self._version("default").layout
        try:
            written = layout.write(Conversation(list(messages)), generation_prompt=True)
        except RowError as problem:
            raise GradgateError(f"Cannot make a prompt: {problem}.") from None
        literals = layout.defacer.literals(written)
        return encode_around(written.text, literals, self._tokenizer).tolist()

    def render(self, conversation: Conversation, day: datetime | None = None) -> list[Rendering]:
        """Examples that train each reply once, or a RowError. `day` is the template's today."""
        if not self.is_own and not self._tokens["eos_token"]:
            raise UnusableTemplateError(
                "the model has no chat template, and its tokenizer no special token to end a "
                "reply with; give --chat-template"
            )
        outline = Outline.of(conversation)
        return self._version_for(outline).render(conversation, outline, day)

    def _version_for(self, outline: Outline) -> "_Version":
        """Calls without a list of tools take `tool_use` too, rather than a second syntax."""
        if "tool_use" in self._sources and outline.uses_tools:
            return self._version("tool_use")
        return self._version("default")

    def _version(self, name: str) -> "_Version":
        """Compiled at first use, so that a broken template does not stop training on plain text."""
        if name not in self._sources:
            raise GradgateError(
                f"{self._origin} has the versions {', '.join(self._sources)} but no default; "
                "give --chat-template a file with one of them."
            )
        if name not in self._versions:
            template = Template(self._sources[name], self._origin, self._tokens)
            self._versions[name] = _Version(Layout(template, self._tokenizer, name == "tool_use"))
        return self._versions[name]


class _Version:
    """One of a model's templates, and what has been learnt about it."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._verdict = lru_cache(_OUTLINES)(self._verdict_on)

    def render(
        self, conversation: Conversation, outline: Outline, day: datetime | None
    ) -> list[Rendering]:
        if self.layout.problem:
            raise UnusableTemplateError(self.layout.problem)
        if isinstance(verdict := self._verdict(outline), str):
            raise RowError(verdict)
        if day:
            variables = {"strftime_now": day.strftime, **conversation.variables}
            conversation = replace(conversation, variables=variables)
        as_text = outline.uses_tools and self._tool_syntax.spells_out(outline)
        contexts = Contexts(self.layout, self._adapt(conversation, outline))
        renderings = []
        for written, trained in contexts.texts(only_grows=verdict):
            literals = self.layout.defacer.literals(written)
            remarks = [TOOLS_AS_TEXT] * as_text + [TOKEN_AS_TEXT] * bool(literals)
            renderings.append(Rendering(written.text, trained, literals, remarks))
        return renderings

    def _verdict_on(self, outline: Outline) -> bool | str:
        """Whether one text holds such a conversation, or else why the template would garble it."""
        try:
            return outline.checked(self.layout, lambda c: self._adapt(c, outline)).only_grows()
        except RowError as problem:
            return str(problem)

    def _adapt(self, conversation: Conversation, outline: Outline) -> Conversation:
        if reasoning.has_field(conversation) and self._knows_no_reasoning:
            conversation = reasoning.with_reasoning_inline(conversation)
        return self._tool_syntax.adapt(conversation) if outline.uses_tools else conversation

    @cached_property
    def _tool_syntax(self) -> ToolSyntax:
        return ToolSyntax.of(self.layout)

    @cached_property
    def _knows_no_reasoning(self) -> bool:
        return reasoning.knows_none(self.layout)


def chat_for(source: "Source", tokenizer: Tokenizer, template: Path | None = None) -> Chat:
    """The template in the given file, else the model's own, else the fallback."""
    companions = source.companions
    tokens = named_tokens(companions)
    if template is None:
        return Chat(tokenizer, chat_templates(companions), "The model's chat template", tokens)
    return Chat(tokenizer, read_templates(template), str(template), tokens)


def read_templates(path: Path) -> dict[str, str]:
    """A Jinja file, or a JSON file with a "chat_template"."""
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
