"""A turn's content as a list of typed parts, which some multimodal templates take instead."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from gradgate.data.chat.replies import Render, placeholder
from gradgate.data.rows.messages import Conversation, Message, turn, without_copies
from gradgate.formats.row import RowError

_ROLES = frozenset({"system", "user", "assistant", "tool"})


def typed_roles(render: Render) -> frozenset[str]:
    """The roles whose text the template takes only as typed parts."""

    def takes(typed: Collection[str], *roles: str) -> bool:
        turns = [turn(role, placeholder(number)) for number, role in enumerate(roles)]
        with suppress(RowError):
            text = render(with_parts(Conversation(turns), typed), False)
            return all(is_unpacked(message["content"], text) for message in turns)
        return False

    if takes((), "user", "assistant") or not takes(_ROLES, "user", "assistant"):
        return frozenset()
    return _ROLES if takes(_ROLES, "system", "user", "assistant") else _ROLES - {"system"}


def with_parts(
    conversation: Conversation, roles: Collection[str], thinking: bool = False
) -> Conversation:
    """Give these roles' turns typed parts. With `thinking`, a reply's reasoning becomes one."""

    def typed(message: Message) -> Message:
        if not isinstance(message["content"], str):
            return message
        text = [{"type": "text", "text": message["content"]}]
        if thinking and "reasoning_content" in message:
            message = without_copies(message)
            thought = {"type": "thinking", "thinking": message.pop("reasoning_content")}
            return message | {"content": [thought, *text * bool(message["content"])]}
        return message | {"content": text} if message["role"] in roles else message

    return replace(conversation, messages=[*map(typed, conversation.messages)])


def is_unpacked(word: str, text: str) -> bool:
    """Whether the word is in the text, other than in a list of parts that is printed whole."""
    return bool(re.search(f"(?<!['\"]){word}", text))
