"""Finding the replies in what a chat template renders, without editing the template.

Rendering ever longer parts of a conversation would not do: Qwen3, for one, writes a reply
differently once another follows. So a made-up conversation shows which header opens a reply and
which marker ends it, and the replies are what lies between those in the whole rendering. Where the
data itself spells a header or marker, they are looked for in a second rendering of the same
length, in which the data's are defaced.
"""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from gradgate.data.messages import Conversation, turn
from gradgate.formats.row import RowError

Span = tuple[int, int]  # the start and end of some characters
Render = Callable[[Conversation, bool], str]  # with or without the generation prompt

_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]+>|.", re.DOTALL)


@dataclass(frozen=True)
class Frame:
    """What a template puts around a reply."""

    ends: list[str]  # its end markers, or without any, the headers that can follow it, after a gap
    reply: re.Pattern[str]  # a header, and as its group the reply with its end marker
    lookalike: re.Pattern[str]  # the first character of a header or marker

    @classmethod
    def of(cls, render: Render, special: Collection[str]) -> "Frame":
        words = [f"Xq{n}qX" for n in range(4)]
        turns = [turn(*pair) for pair in zip(["user", "assistant"] * 2, words, strict=True)]
        gaps = re.split(_any_of(words), render(Conversation(turns), False))
        if len(gaps) != 5:
            raise RowError("the chat template does not write each turn once; give --chat-template")
        _, before, between, _, after = gaps
        closed, opened = (
            render(Conversation(turns[:1]), prompt).partition(words[0])[2]
            for prompt in (False, True)
        )

        header = _header(before, closed, opened)
        markers = _markers(between, after, closed, special)
        if markers and (rest := header.removeprefix(markers[0])).strip():
            header = rest  # a template that always adds the prompt hid where the question ends
        ends = markers or [between.lstrip(), header]
        if not all(text.strip() for text in (header, *ends)):
            raise RowError("the chat template does not mark its replies; give --chat-template")
        ending = f"(?:{_any_of(ends)})" if markers else rf"(?={_any_of(ends)}|\Z)"
        gap = "" if markers else between.removesuffix(between.lstrip())
        return cls(
            [gap + text.strip() for text in ends],
            re.compile(f"{re.escape(header)}(.*?{ending})", re.DOTALL),
            re.compile(f"(?={_any_of(text.strip() for text in (header, *ends))})."),
        )

    def spans(self, conversation: Conversation, text: str, render: Render) -> list[Span]:
        """Each reply with its end marker, in `text`, which is the conversation's rendering."""
        messages = [self._deface(m) | {"role": m["role"]} for m in conversation.messages]
        tools, variables = self._deface([conversation.tools, conversation.variables])
        defaced = replace(conversation, messages=messages, tools=tools, variables=variables)
        searched = text if defaced == conversation else render(defaced, False)
        found = [match.span(1) for match in self.reply.finditer(searched)]
        if len(searched) != len(text) or len(found) != len(conversation.replies):
            raise RowError(
                "the chat template does not write each of these replies between its usual header "
                "and end marker; change the turns or give --chat-template"
            )
        return found

    def _deface(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.lookalike.sub(lambda first: "^" if first[0] == "~" else "~", value)
        if isinstance(value, list):
            return [self._deface(item) for item in value]
        if isinstance(value, dict):
            return {self._deface(key): self._deface(item) for key, item in value.items()}
        return value


def _header(before: str, closed: str, opened: str) -> str:
    """From what follows a question: before a reply, at the end, and with the generation prompt."""
    question_end = _shared(before, closed)
    prompted = before[question_end : _shared(before, opened)]
    # Some templates have no generation prompt, and some end the question with the reply's header.
    return next((text for text in (prompted, before[question_end:]) if text.strip()), before)


def _markers(between: str, after: str, closed: str, special: Collection[str]) -> list[str]:
    """From what follows an earlier reply, the last reply and a last question."""

    def first_special(text: str) -> str:
        return min((token for token in special if token in text), key=text.find, default="")

    last = first_special(after) or after.strip()
    if last and last in between:
        return [last]
    # Some end the last reply with end-of-text, and the others as they end any turn.
    earlier = first_special(between)
    return [earlier, last] if last and earlier and earlier in closed else []


def _shared(one: str, other: str) -> int:
    """The length of their common start, which never ends inside a <tag>."""
    pairs = zip(_TAG_OR_CHARACTER.findall(one), _TAG_OR_CHARACTER.findall(other), strict=False)
    return sum(len(a) for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, texts))
