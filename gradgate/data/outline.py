"""A conversation's outline, and a stand-in for it that shows what a template leaves out."""

from dataclasses import dataclass
from typing import NamedTuple

from gradgate.data.messages import Conversation, turn
from gradgate.data.replies import Frame, Render
from gradgate.formats.row import Object, RowError


class Turn(NamedTuple):
    role: str
    has_content: bool
    calls: int


@dataclass(frozen=True)
class Outline:
    """A conversation without its texts. A file has few different ones, each checked once."""

    turns: tuple[Turn, ...]
    has_tools: bool

    @classmethod
    def of(cls, conversation: Conversation) -> "Outline":
        turns = tuple(
            Turn(m["role"], bool(m["content"]), len(m.get("tool_calls", ())))
            for m in conversation.messages
        )
        return cls(turns, bool(conversation.tools))

    @property
    def uses_tools(self) -> bool:
        return self.has_tools or any(calls or role == "tool" for role, _, calls in self.turns)

    def check(self, render: Render, frame: Frame) -> None:
        """Every part must be rendered, each reply's within that reply's span and no other's."""
        stand_in, words = self._stand_in()
        text = render(stand_in, False)
        for word, number in words.items():
            if word not in text:
                part = f"turn {number} ({self.turns[number - 1].role})" if number else "the tools"
                raise RowError(
                    f"the chat template leaves out {part}; change the turns or give --chat-template"
                )
        replies = (number for number, t in enumerate(self.turns, 1) if t.role == "assistant")
        spans = dict(zip(replies, frame.spans(stand_in, text, render), strict=True))
        for word, number in words.items():
            at = text.index(word)
            inside = [reply for reply, (start, end) in spans.items() if start <= at < end]
            if inside != ([number] if number in spans else []):
                raise RowError(
                    f"the chat template does not set turn {number} apart from the replies; "
                    "change the turns or give --chat-template"
                )

    def _stand_in(self) -> tuple[Conversation, dict[str, int]]:
        """Each text is a word of its own, listed with its turn's number, or 0 for the tools."""
        words: dict[str, int] = {}

        def word(number: int) -> str:
            words[new := f"Xq{len(words)}qX"] = number
            return new

        def function(number: int, **rest: object) -> Object:
            return {"type": "function", "function": {"name": word(number), **rest}}

        messages = []
        for number, (role, has_content, calls) in enumerate(self.turns, 1):
            message = turn(role, word(number) if has_content else "")
            if calls:
                message["tool_calls"] = [function(number, arguments={}) for _ in range(calls)]
            messages.append(message)
        schema = {"type": "object", "properties": {}}
        tools = [function(0, description="", parameters=schema)] if self.has_tools else []
        return Conversation(messages, tools), words
