"""A reply's reasoning, which templates take in a field, within <think> tags, or not at all."""

import re
from collections.abc import Iterator
from dataclasses import replace

from gradgate.data.chat.renderer import PREFIX, Renderer
from gradgate.data.chat.replies import placeholder
from gradgate.data.rows.messages import Conversation, Message, turn, with_reasoning, without_copies

OPEN, CLOSE = "<think>", "</think>"

_FIELD = "reasoning_content"
_TAGS = re.compile(f"{OPEN}|{CLOSE}")


def is_unsupported(renderer: Renderer) -> bool:
    """Whether the template ignores the field, and keeps <think> in earlier replies as any text."""
    question, thought = turn("user", placeholder(0)), placeholder(1)
    apart = with_reasoning(turn("assistant", placeholder(2)), thought)
    later = [turn("user", placeholder(3)), turn("assistant", placeholder(4))]
    return not renderer.writes(thought, Conversation([question, apart])) and renderer.writes(
        thought, Conversation([question, _inline(apart), *later])
    )


def has_field(conversation: Conversation) -> bool:
    return any(_FIELD in reply for reply in conversation.replies)


def with_reasoning_inline(conversation: Conversation) -> Conversation:
    return replace(conversation, messages=[*map(_inline, conversation.messages)])


def forms_of(reply: Message) -> Iterator[Message]:
    """Yield the reply as it is, and then in forms of which a template may keep more."""
    yield reply
    thought, close, answer = reply["content"].partition(CLOSE)
    if close and _FIELD not in reply and (thought := thought.strip().removeprefix(OPEN)):
        yield with_reasoning(reply | {"content": answer.lstrip("\n")}, thought)
    inline = _inline(reply)
    thought, close, answer = inline["content"].rpartition(CLOSE)
    gap = answer.removesuffix(answer.lstrip())
    yield inline | {
        PREFIX: inline.get(PREFIX, "") + thought + close + gap,
        "content": answer.lstrip(),
    }


def is_whole(reply: Message, rendered: str) -> bool:
    """Whether all of the reply is rendered, apart from white space and <think> tags."""
    said = reply.get(PREFIX, "") + reply["content"]
    thought, close, _ = said.partition(CLOSE)
    if close and thought.strip() == OPEN and CLOSE not in rendered:  # an empty block counts too
        return False
    parts = [part.strip() for part in (reply.get(_FIELD, ""), *_TAGS.split(said))]
    return _in_order(parts, rendered) or _in_order(
        [*map(_without_spaces, parts)], _without_spaces(rendered)
    )


def _inline(message: Message) -> Message:
    """The turn with its `reasoning_content` in front of its text, unless that has it already."""
    if _FIELD not in message:
        return message
    message = without_copies(message)
    thought, key = message.pop(_FIELD).strip(), PREFIX if PREFIX in message else "content"
    if thought in message[key].rpartition(CLOSE)[0]:
        return message
    return message | {key: f"{OPEN}\n{thought}\n{CLOSE}\n\n{message[key]}"}


def _in_order(parts: list[str], text: str) -> bool:
    at = 0
    for part in parts:
        if (at := text.find(part, at)) < 0:
            return False
        at += len(part)
    return True


def _without_spaces(text: str) -> str:
    return "".join(text.split())
