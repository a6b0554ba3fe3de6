"""A model's chat template and tokenizer together: conversations to text, prompts to ids."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gradgate.data import fallbacks
from gradgate.data.messages import Conversation, Message, is_trained
from gradgate.data.outline import Outline
from gradgate.data.replies import Frame, Span
from gradgate.data.sandbox import Template
from gradgate.data.tools import with_tools_as_text
from gradgate.formats.json_file import Fields
from gradgate.formats.row import RowError
from gradgate.formats.text import read_text
from gradgate.formats.tokenizer_config import chat_templates, named_tokens, templates_in
from gradgate.tokenizer import Tokenizer
from gradgate.world import WORLD
from oracle.spec.errors import GradgateError

if TYPE_CHECKING:  # a tokenising process starts much sooner without the readers of models
    from gradgate.sources import Source

TOOLS_AS_TEXT = "the chat template cannot write the tool use, so it is spelled out in plain turns"
REPLY_CUT = "the chat template leaves out the last reply's reasoning or other text"


@dataclass(frozen=True)
class Rendering:
    text: str
    trained: list[Span]
    remarks: Sequence[str] = ()  # how this differs from what the row says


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
        self._layouts: dict[str, _Layout] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_layouts": {}}  # a compiled template does not pickle

    @property
    def fingerprint(self) -> str:
        """A digest of all that decides a conversation's ids, the same in every process."""
        decisive = [self._tokenizer.fingerprint, self.is_own, self._sources, self._tokens]
        return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The model's stop tokens, and the one with which the template ends a reply."""
        special, ends = self._tokenizer.special, [end.lstrip() for end in self._ends]
        ending = {special[text] for text in special if any(end.startswith(text) for end in ends)}
        return self._tokenizer.stop_ids | ending

    @property
    def stop_texts(self) -> list[str]:
        """What ends a reply where the tokenizer has no special token for it."""
        special = tuple(self._tokenizer.special)
        return [end for end in self._ends if not end.lstrip().startswith(special)]

    @cached_property
    def _ends(self) -> list[str]:
        with suppress(RowError):
            return self._layout(has_tools=False).frame.ends
        return []

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The conversation so far, followed by the header of a reply."""
        try:
            text = self._layout(has_tools=False).render(Conversation(list(messages)), True)
        except RowError as problem:
            raise GradgateError(f"Cannot make a prompt: {problem}.") from None
        return self._tokenizer.encode(text).tolist()

    def render(self, conversation: Conversation) -> Rendering:
        """The whole conversation and its trained replies, or a RowError."""
        if not self.is_own and not self._tokens["eos_token"]:
            raise RowError(
                "the model has no chat template, and its tokenizer no special token to end a "
                "reply with; give --chat-template"
            )
        layout, outline = self._layout(bool(conversation.tools)), Outline.of(conversation)
        remarks = []
        is_rwkv = self._sources.get("default") == fallbacks.RWKV  # plain turns are its own way
        if outline.uses_tools and (is_rwkv or layout.problem_with(outline)):
            conversation = with_tools_as_text(conversation)
            layout, outline = self._layout(has_tools=False), Outline.of(conversation)
            remarks += [] if is_rwkv else [TOOLS_AS_TEXT]
        if problem := layout.problem_with(outline):
            raise RowError(problem)

        text = layout.render(conversation, False)
        replies, spans = conversation.replies, layout.frame.spans(conversation, text, layout.render)
        if not _is_whole(replies[-1], text[slice(*spans[-1])]):
            remarks.append(REPLY_CUT)
        trained = [span for reply, span in zip(replies, spans, strict=True) if is_trained(reply)]
        return Rendering(text, trained, remarks)

    def _layout(self, has_tools: bool) -> "_Layout":
        """Compiled at first use, so that a broken template does not stop training on plain text."""
        name = "tool_use" if has_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise GradgateError(
                f"{self._origin} has the versions {', '.join(self._sources)} but no default; "
                "give --chat-template a file with one of them."
            )
        if name not in self._layouts:
            template = Template(self._sources[name], self._origin, self._tokens)
            self._layouts[name] = _Layout(template, self._tokenizer, name == "tool_use")
        return self._layouts[name]


class _Layout:
    """One template, and what has been learnt about it."""

    def __init__(self, template: Template, tokenizer: Tokenizer, needs_tools: bool) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._no_tools: list[object] | None = [] if needs_tools else None
        self._problems: dict[Outline, str | None] = {}

    @cached_property
    def frame(self) -> Frame:
        return Frame.of(self.render, self._tokenizer.special)

    def render(self, conversation: Conversation, generation_prompt: bool) -> str:
        given = {
            "messages": conversation.messages,
            "tools": conversation.tools or self._no_tools,
            "add_generation_prompt": generation_prompt,
        }
        return self._template.render({"documents": None, **conversation.variables, **given})

    def problem_with(self, outline: Outline) -> str | None:
        """Why the template would garble conversations with this outline, if it would."""
        if outline not in self._problems:
            try:
                outline.check(self.render, self.frame)
                self._problems[outline] = None
            except RowError as problem:
                self._problems[outline] = str(problem)
        return self._problems[outline]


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


def _is_whole(reply: Message, rendered: str) -> bool:
    """Templates may trim a reply and set its reasoning apart."""
    parts = [reply.get("reasoning_content", ""), *re.split("</?think>", reply["content"])]
    return all(part.strip() in rendered for part in parts)
