"""Telling a template's own control tokens and headers from the same strings in the data.

A conversation that contains any is rendered a second time, escaped: their first characters are
replaced. The two texts have the same length, and what is left in the second is the template's own.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from gradgate.data.chat.replies import Span, any_of
from gradgate.data.rows.messages import Conversation, Message

# Models write these in their replies, so there they are tokens even if they are special ones.
REPLY_TAGS = frozenset({"<think>", "</think>", "<tool_call>", "</tool_call>"})

_SUBSTITUTES = {"~": "^", "\0": "\1"}  # as long as the original, also in JSON
_SUBSTITUTE = re.compile(r"[~^\x01]|(?<=\\u000)1")


@dataclass(frozen=True)
class Rendered:
    """A conversation's text, and the same text rendered from the escaped conversation."""

    text: str
    escaped: str

    def __getitem__(self, part: slice) -> "Rendered":
        return Rendered(self.text[part], self.escaped[part])

    @classmethod
    def joined(cls, *parts: "Rendered") -> "Rendered":
        return cls("".join(part.text for part in parts), "".join(part.escaped for part in parts))


class Escaper:
    """Escapes a conversation, by replacing the first character of each of the given strings.

    `controls` are those of control tokens, and `others` those of headers and end markers.
    """

    def __init__(self, controls: Collection[str], others: Collection[str] = ()) -> None:
        self._control = re.compile(any_of(controls))
        self._anywhere = re.compile(any_of({*controls, *others}))
        self._in_replies = re.compile(any_of({*controls} - REPLY_TAGS | {*others}))

    def __call__(self, conversation: Conversation) -> Conversation:
        tools, variables = _escaped([conversation.tools, conversation.variables], self._anywhere)
        messages = [*map(self._message, conversation.messages)]
        return replace(conversation, messages=messages, tools=tools, variables=variables)

    def literals(self, written: Rendered) -> list[Span]:
        """The spans in which the data, and not the template, spells a control token."""
        if written.text == written.escaped:
            return []
        found = self._control.finditer(written.text)
        return [token.span() for token in found if written.escaped[token.start()] != token[0][0]]

    def _message(self, message: Message) -> Message:
        pattern = self._in_replies if message["role"] == "assistant" else self._anywhere
        return {k: v if k == "role" else _escaped(v, pattern) for k, v in message.items()}


def is_escaped_copy(escaped: str, text: str) -> bool:
    """Whether the two differ only in substitutes, unlike where a template cuts or sorts by one."""
    if len(escaped) != len(text):
        return False
    at = 0
    for piece in () if escaped == text else _SUBSTITUTE.split(escaped):
        if not text.startswith(piece, at):
            return False
        at += len(piece) + 1
    return True


def _escaped(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        pieces, at = [], 0
        while found := pattern.search(value, at):  # they may overlap
            pieces += [value[at : found.start()], _SUBSTITUTES.get(found[0][0], "~")]
            at = found.start() + 1
        return "".join([*pieces, value[at:]])
    if isinstance(value, list):
        return [_escaped(item, pattern) for item in value]
    if isinstance(value, dict):
        return {_escaped(key, pattern): _escaped(item, pattern) for key, item in value.items()}
    return value
