"""A conversation's structure, and a probe of that structure that shows what a template drops."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gradgate.data.chat.contexts import Contexts
from gradgate.data.chat.renderer import Renderer
from gradgate.data.chat.replies import PLACEHOLDER, placeholder
from gradgate.data.rows.messages import Conversation, turn
from gradgate.formats.row import Object, RowError


class Turn(NamedTuple):
    role: str
    has_content: bool = True
    calls: int = 0


@dataclass(frozen=True)
class Structure:
    """A conversation without its texts. A file has few different ones, each checked once."""

    turns: tuple[Turn, ...]
    has_tools: bool
    variables: str = "{}"  # as JSON

    @classmethod
    def of(cls, conversation: Conversation) -> "Structure":
        turns = tuple(
            Turn(m["role"], bool(m["content"]), len(m.get("tool_calls", ())))
            for m in conversation.messages
        )
        return cls(turns, bool(conversation.tools), json.dumps(conversation.variables))

    @property
    def has_calls(self) -> bool:
        """Whether a turn is a tool call or a tool's result."""
        return any(calls or role == "tool" for role, _, calls in self.turns)

    @property
    def uses_tools(self) -> bool:
        return self.has_tools or self.has_calls

    def checked(
        self, renderer: Renderer, adapt: Callable[[Conversation], Conversation]
    ) -> Contexts:
        """Render the probe, after `adapt`, and return its contexts or raise a RowError.

        Every part must be rendered, each reply's within that reply's span and no other's.
        """
        probe, words = self._probe()
        probe = adapt(probe)
        text = renderer.write(probe).text
        found = {*PLACEHOLDER.findall(text)}
        for spelt, number in words.items():
            if spelt not in found and not self._is_in_prompts(number, spelt, probe, renderer):
                part = f"turn {number} ({self.turns[number - 1].role})" if number else "the tools"
                raise RowError(
                    f"the chat template leaves out {part}; change the turns or give --chat-template"
                )
        contexts = Contexts(renderer, probe)
        for reply, span in zip(probe.replies, contexts.whole.replies, strict=True):
            if misplaced := {*PLACEHOLDER.findall(str(reply))} ^ {
                *PLACEHOLDER.findall(text, *span)
            }:
                raise RowError(
                    f"the chat template does not set turn {min(map(words.__getitem__, misplaced))} "
                    "apart from the replies; change the turns or give --chat-template"
                )
        return contexts

    def _is_in_prompts(
        self, number: int, spelt: str, probe: Conversation, renderer: Renderer
    ) -> bool:
        """Whether it is a system prompt that is written only when a reply is due, as Mistral's."""
        asked = replace(probe, messages=probe.messages[:2])
        is_system = number == 1 and self.turns[0].role == "system"
        return is_system and spelt in renderer.render(asked, True)

    def _probe(self) -> tuple[Conversation, dict[str, int]]:
        """A conversation of placeholders, and each one's turn number, or 0 for the tools."""
        words: dict[str, int] = {}

        def new_placeholder(number: int) -> str:
            words[new := placeholder(len(words))] = number
            return new

        def function(number: int, **rest: object) -> Object:
            return {"type": "function", "function": {"name": new_placeholder(number), **rest}}

        messages = []
        for number, (role, has_content, calls) in enumerate(self.turns, 1):
            message = turn(role, new_placeholder(number) if has_content else "")
            if calls:
                message["tool_calls"] = [function(number, arguments={}) for _ in range(calls)]
            messages.append(message)
        schema = {"type": "object", "properties": {}}
        tools = [function(0, description="", parameters=schema)] if self.has_tools else []
        return Conversation(messages, tools, json.loads(self.variables)), words
