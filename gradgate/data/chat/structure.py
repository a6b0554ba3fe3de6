"""A conversation's structure, and a probe of that structure that shows what a template drops."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gradgate.data.chat.contexts import Contexts
from gradgate.data.chat.renderer import Renderer
from gradgate.data.chat.replies import LISTING_KEYS, PLACEHOLDER, placeholder
from gradgate.data.rows.messages import WRITTEN_CALLS, Conversation, Message, turn
from gradgate.formats.row import Object, RowError


class Turn(NamedTuple):
    role: str
    has_content: bool = True
    calls: int = 0
    keys: tuple[str, ...] = ()  # that hold tool use in the form of one family's templates


class _Part(NamedTuple):
    """What a placeholder stands for."""

    number: int  # of its turn, or 0 for the tools
    name: str


@dataclass(frozen=True)
class Structure:
    """A conversation without its texts. A file has few different ones, each checked once."""

    turns: tuple[Turn, ...]
    has_tools: bool
    variables: str = "{}"  # as JSON

    @classmethod
    def of(cls, conversation: Conversation) -> "Structure":
        keys = (WRITTEN_CALLS, *(() if conversation.tools else LISTING_KEYS))
        turns = tuple(
            Turn(m["role"], _has_text(m), len(m.get("tool_calls", ())), _filled(m, keys))
            for m in conversation.messages
        )
        return cls(turns, bool(conversation.tools), json.dumps(conversation.variables))

    @property
    def has_calls(self) -> bool:
        """Whether a turn is a tool call or a tool's result."""
        return any(each.calls or each.role == "tool" for each in self.turns)

    def checked(
        self, renderer: Renderer, adapt: Callable[[Conversation], Conversation]
    ) -> Contexts:
        """Render the probe, after `adapt`, and return its contexts or raise a RowError.

        Every part must be rendered, each reply's within that reply's span and no other's.
        """
        probe, words = self._probe()
        probe = adapt(probe)
        self._check_has_all(text := renderer.write(probe).text, words, probe, renderer)
        contexts = Contexts(renderer, probe)
        for reply, span in zip(probe.replies, contexts.whole.replies, strict=True):
            if misplaced := {*PLACEHOLDER.findall(str(reply))} ^ {
                *PLACEHOLDER.findall(text, *span)
            }:
                number = min(words[spelt].number for spelt in misplaced)
                raise RowError(
                    f"the chat template does not set turn {number} apart from the replies; change "
                    "the turns or give --chat-template"
                )
        return contexts

    def check_prompt(
        self, renderer: Renderer, adapt: Callable[[Conversation], Conversation]
    ) -> None:
        """Raise a RowError if a prompt of this structure lacks a part of it."""
        probe, words = self._probe()
        probe = adapt(probe)
        self._check_has_all(renderer.write(probe, True).text, words, probe, renderer)

    def _check_has_all(
        self, text: str, words: dict[str, _Part], probe: Conversation, renderer: Renderer
    ) -> None:
        found = {*PLACEHOLDER.findall(text)}
        for spelt, (number, name) in words.items():
            if spelt not in found and not self._is_in_prompts(number, spelt, probe, renderer):
                raise RowError(
                    f"the chat template leaves out {name}; change the turns or give --chat-template"
                )

    def _is_in_prompts(
        self, number: int, spelt: str, probe: Conversation, renderer: Renderer
    ) -> bool:
        """Whether it is a system prompt that is written only when a reply is due, as Mistral's."""
        asked = replace(probe, messages=probe.messages[:2])
        is_system = number == 1 and self.turns[0].role == "system"
        return is_system and spelt in renderer.render(asked, True)

    def _probe(self) -> tuple[Conversation, dict[str, _Part]]:
        """A conversation of placeholders, and what each one stands for."""
        words: dict[str, _Part] = {}

        def new_placeholder(number: int, key: str = "") -> str:
            name = f"turn {number} ({self.turns[number - 1].role})" if number else "the tools"
            name = f'the "{key}" of {name}' if key else name
            words[new := placeholder(len(words))] = _Part(number, name)
            return new

        def function(number: int, **rest: object) -> Object:
            return {"type": "function", "function": {"name": new_placeholder(number), **rest}}

        messages = []
        for number, (role, has_content, calls, keys) in enumerate(self.turns, 1):
            message = turn(role, new_placeholder(number) if has_content else "")
            message |= {key: new_placeholder(number, key) for key in keys}
            if calls:
                message["tool_calls"] = [function(number, arguments={}) for _ in range(calls)]
            messages.append(message)
        schema = {"type": "object", "properties": {}}
        tools = [function(0, description="", parameters=schema)] if self.has_tools else []
        return Conversation(messages, tools, json.loads(self.variables)), words


def _filled(message: Message, keys: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(key for key in keys if message.get(key) and message[key] != "[]")


def _has_text(message: Message) -> bool:
    return bool(message["content"] or message.get("reasoning_content"))
