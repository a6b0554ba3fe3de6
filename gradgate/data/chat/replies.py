"""Finding the replies in what a chat template renders, without editing the template.

A made-up conversation shows which header opens a reply and which marker ends it, and the replies
are what lies between those.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from gradgate.data.rows.messages import Conversation, turn
from gradgate.formats.row import RowError

Span = tuple[int, int]  # the start and end of some characters
Render = Callable[[Conversation, bool], str]  # with or without the generation prompt

# A key of a reply: text that the template would leave out, and that goes in front of what it keeps.
PREFIX = "gradgate.prefix"
# The keys of a system turn under which some templates take the tools, as a string of JSON.
LISTING_KEYS = ("tools", "functions")

PLACEHOLDER = re.compile(r"Xq\d+qX")  # any that `placeholder` makes
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]+>|.", re.DOTALL)


def placeholder(number: int) -> str:
    """A text for a made-up conversation, which no template writes by itself."""
    return f"Xq{number}qX"


@dataclass(frozen=True)
class Delimiters:
    """The headers and end markers that a template puts around a reply."""

    headers: list[str]  # the usual one, and any other that follows a tool's result
    ends: list[str]  # its end markers, or without any, the headers that can follow it, after a gap
    tags: frozenset[str]  # all that stand between turns, such as <|im_start|> or [INST]
    _header: re.Pattern[str]
    _end: re.Pattern[str]

    @classmethod
    def of(cls, render: Render, special: Collection[str]) -> "Delimiters":
        """Infer them by rendering made-up conversations. `special` are the special tokens."""
        words = [placeholder(n) for n in range(4)]
        turns = [turn(*pair) for pair in zip(["user", "assistant"] * 2, words, strict=True)]
        gaps = re.split(any_of(words), render(Conversation(turns), False))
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

        # A space that the prompt lacks, as after Mistral's [/INST], is the model's to write.
        is_bare = header != header.rstrip() and opened.endswith(header.rstrip())
        headers = [header.rstrip() if is_bare else header]
        opens = any_of(headers)
        after_call, after_result = _around_result(render)
        call_markers = _call_markers(after_call, markers, special)
        ends = [*ends, *call_markers]
        if header.strip() not in after_result and (tags := [*_TAG.finditer(after_result)]):
            other = after_result[tags[-1].start() :]
            others = [other.rstrip()] if is_bare else [other, other.rstrip()]
            headers += others
            # Where results stand within the model's turn, another or the turn's end may follow.
            opens += f"|(?:{any_of(others)})(?!{any_of(ends if call_markers else ())})"
        gap = "" if markers else between.removesuffix(between.lstrip())
        return cls(
            [text.strip() for text in headers],
            [gap + text.strip() for text in ends],
            frozenset(_TAG.findall(" ".join([*gaps, after_result, *_listings(render)]))),
            re.compile(opens),
            re.compile(any_of(ends) if markers else rf"(?={any_of(ends)}|\Z)"),
        )

    def replies(self, text: str) -> Iterator[Span]:
        """Yield each reply's span, with its end marker. `text` must be the escaped one."""
        at = 0
        while header := self._header.search(text, at):
            if not (end := self._end.search(text, header.end())):
                return
            if header[0].strip() != self.headers[0]:  # it ends a result, and more may follow
                *_, header = self._header.finditer(text, header.start(), end.start())
            yield header.end(), (at := end.end())

    def opening(self, text: str, start: int) -> int | None:
        """Where the last header from `start` on ends, if there is one."""
        return max((header.end() for header in self._header.finditer(text, start)), default=None)


def _header(before: str, closed: str, opened: str) -> str:
    """Infer a reply's header from what follows a question: mid-way, last, and in a prompt."""
    question_end = _common_prefix(before, closed)
    prompted = before[question_end : _common_prefix(before, opened)]
    # Some templates have no generation prompt, and some end the question with the reply's header.
    return next((text for text in (prompted, before[question_end:]) if text.strip()), before)


def _markers(between: str, after: str, closed: str, special: Collection[str]) -> list[str]:
    """Infer the end markers from what follows an earlier reply, the last, and a last question."""

    def first_special(text: str) -> str:
        return min((token for token in special if token in text), key=text.find, default="")

    last = first_special(after) or after.strip()
    if last and last in between:
        return [last]
    # Some end the last reply with end-of-text, and the others as they end any turn.
    earlier = first_special(between)
    return [earlier, last] if last and earlier and earlier in closed else []


def _call_markers(after_call: str, markers: list[str], special: Collection[str]) -> list[str]:
    """The token that ends a reply with a call, if the usual markers do not."""
    if not markers or any(marker in after_call for marker in markers):
        return []
    return [token for token in special if after_call.rstrip().endswith(token)][:1]


def _listings(render: Render) -> Iterator[str]:
    """Yield what a system turn that lists tools is rendered as, if the template takes one."""
    system = turn("system", placeholder(0)) | dict.fromkeys(LISTING_KEYS, "[]")
    with suppress(RowError):
        yield render(Conversation([system, turn("user", placeholder(1))]), True)


def _around_result(render: Render) -> tuple[str, str]:
    """The rest of a reply after a call's name, and what follows a result up to the next reply.

    Both are empty unless the template writes tool use, and the first if a result changes it.
    """
    call_id = "a" * 9
    forms: list[object] = [{}, "{}"]  # of the arguments
    for arguments in forms:
        function = {"name": placeholder(1), "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        turns = [
            turn("user", placeholder(0)),
            turn("assistant", "") | {"tool_calls": [call]},
            turn("tool", placeholder(2)) | {"tool_call_id": call_id},
            turn("assistant", placeholder(3)),
            turn("user", placeholder(4)),
        ]
        with suppress(RowError):
            text = render(Conversation(turns), False)
            pattern = f"{placeholder(1)}(.*){placeholder(2)}(.*){placeholder(3)}"
            if found := re.search(pattern, text, re.DOTALL):
                last = render(Conversation(turns[:2]), False).partition(placeholder(1))[2]
                return last if found[1].startswith(last) else "", found[2]
    return "", ""


def _common_prefix(one: str, other: str) -> int:
    """The length of two texts' common prefix, which never ends inside a <tag>."""
    pairs = zip(_TAG_OR_CHARACTER.findall(one), _TAG_OR_CHARACTER.findall(other), strict=False)
    return sum(len(a) for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def any_of(texts: Iterable[str]) -> str:
    """A pattern that matches the longest of these texts, and nothing if there is none."""
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"
