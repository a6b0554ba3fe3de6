"""A reply's reasoning, which templates take in a field, a typed part, its text, or not at all."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from gradgate.data.chat.escaping import Rendered
from gradgate.data.chat.parts import is_unpacked, with_parts
from gradgate.data.chat.replies import PREFIX, Delimiters, Render, placeholder
from gradgate.data.rows.messages import Conversation, Message, turn, with_reasoning, without_copies
from gradgate.formats.row import RowError

OPEN, CLOSE = "<think>", "</think>"

_FIELD = "reasoning_content"
_INSERTED = "gradgate.inserted"  # a key of a reply whose reasoning the template would leave out
_TAGS = re.compile(f"{OPEN}|{CLOSE}")
_USUAL = f"{OPEN}\n", f"\n{CLOSE}\n\n"
# What stands around the reasoning that some templates cut from a reply, and so never show.
_CUT = _USUAL, ("<|channel>thought\n", "\n<channel|>")


@dataclass(frozen=True)
class ReasoningSyntax:
    """Where a template takes a reply's reasoning, and what stands before and after it."""

    place: Literal["field", "part", "text"] = "field"
    opening: str = _USUAL[0]
    closing: str = _USUAL[1]

    @classmethod
    def of(cls, render: Render, delimiters: Delimiters) -> "ReasoningSyntax":
        """Infer it by rendering made-up conversations."""
        question, thought, answer = turn("user", placeholder(0)), placeholder(1), placeholder(2)

        def text_of(*turns: Message, is_prompt: bool = False) -> str:
            with suppress(RowError):
                return render(Conversation([question, *turns]), is_prompt)
            return ""

        def tags_in(text: str) -> tuple[str, str]:
            """What the thought adds around itself in the reply, if that is other than <think>."""
            start, end = next(delimiters.replies(text), (0, 0))
            found = re.match(rf"(\S.*){thought}(.*\S.*)(?={answer})", text[start:end], re.DOTALL)
            if found and CLOSE not in found[2] and text.replace(found[0], "") == text_of(plain):
                return found[1], found[2]
            return _USUAL

        apart = with_reasoning(plain := turn("assistant", answer), thought)
        if thought in (text := text_of(apart)):
            return cls("field", *tags_in(text))
        [typed] = with_parts(Conversation([apart]), (), thinking=True).messages
        if is_unpacked(thought, text := text_of(typed)):
            return cls("part", *tags_in(text))

        later = turn("user", placeholder(3)), turn("assistant", placeholder(4))
        for opening, closing in _CUT:
            inline = turn("assistant", opening + thought + closing + answer)
            if thought not in text_of(inline, *later):
                return cls("field", opening, closing)
        prompt = text_of(is_prompt=True)
        prefill = prompt[delimiters.opening(prompt, 0) or 0 :]
        return cls("text", prefill if prefill.strip() == OPEN else cls.opening)

    @property
    def has_own_tags(self) -> bool:
        return CLOSE not in self.closing

    def adapt(self, conversation: Conversation) -> Conversation:
        """The conversation with its reasoning where the template takes it."""
        if self.has_own_tags:
            return replace(conversation, messages=[*map(self._apart, conversation.messages)])
        if self.place == "text":
            return replace(conversation, messages=[*map(self._inline, conversation.messages)])
        return conversation

    def forms_of(self, reply: Message) -> Iterator[Message]:
        """Yield the reply as it is, and then in forms of which a template may keep more."""
        yield reply
        if self.has_own_tags:
            yield reply | {_INSERTED: _FIELD in reply}
            return
        thought, close, answer = reply["content"].partition(CLOSE)
        if close and _FIELD not in reply and (thought := thought.strip().removeprefix(OPEN)):
            yield with_reasoning(reply | {"content": answer.lstrip("\n")}, thought)
        inline = self._inline(reply)
        thought, close, answer = inline["content"].rpartition(CLOSE)
        gap = answer.removesuffix(answer.lstrip())
        yield inline | {
            PREFIX: inline.get(PREFIX, "") + thought + close + gap,
            "content": answer.lstrip(),
        }

    def insertion(self, reply: Message) -> str:
        """The reply's reasoning within its tags, if the template does not write it."""
        return self.opening + reply[_FIELD] + self.closing if reply.get(_INSERTED) else ""

    def end_in(self, written: str) -> int:
        """Where the reasoning ends that a written reply begins with, or else 0."""
        thought, closing, _ = written.partition(self.closing)
        return len(thought + closing) if closing and written.startswith(self.opening) else 0

    def prefilled(self, reply: Rendered, prefill: str) -> Rendered:
        """The reply, after a prompt's prefill that opens its reasoning or says that it has none."""
        if reply.text.startswith(prefill):
            return reply
        opening, closing = self.opening.strip(), self.closing.strip()
        if closing not in reply.escaped:
            is_empty_block = _without_spaces(prefill) == _without_spaces(opening + closing)
            return Rendered.joined(Rendered(prefill, prefill), reply) if is_empty_block else reply
        if prefill.strip() != opening:
            return reply
        rest = reply.text.lstrip().removeprefix(opening).lstrip()
        return Rendered.joined(Rendered(prefill, prefill), reply[-len(rest) :])

    def _inline(self, message: Message) -> Message:
        """The turn with its `reasoning_content` in front of its text, unless that has it."""
        if _FIELD not in message:
            return message
        message = without_copies(message)
        thought, key = message.pop(_FIELD).strip(), PREFIX if PREFIX in message else "content"
        if thought in message[key].rpartition(CLOSE)[0]:
            return message
        return message | {key: self.opening + thought + self.closing + message[key]}

    def _apart(self, message: Message) -> Message:
        """The turn with the reasoning that its text begins with in `reasoning_content`."""
        for opening, closing in ((OPEN, CLOSE), (self.opening.strip(), self.closing.strip())):
            block, closed, answer = message["content"].lstrip().partition(closing)
            is_block = block.startswith(opening) and (closed or opening != OPEN)  # or one cut off
            if message["role"] == "assistant" and is_block:
                thought, given = block.removeprefix(opening).strip(), message.get(_FIELD, "")
                both = given if thought in given else f"{given}\n\n{thought}".lstrip()
                message = message | {"content": answer.lstrip()}
                return with_reasoning(message, both) if both else message
        return message


def has_reasoning(reply: Message) -> bool:
    thought, close, _ = reply["content"].partition(CLOSE)
    return _FIELD in reply or bool(close and thought.strip().removeprefix(OPEN))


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


def _in_order(parts: list[str], text: str) -> bool:
    at = 0
    for part in parts:
        if (at := text.find(part, at)) < 0:
            return False
        at += len(part)
    return True


def _without_spaces(text: str) -> str:
    return "".join(text.split())
