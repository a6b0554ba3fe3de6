"""Giving each reply the context that a model has when it writes that reply.

That is the template's prompt for the turns before it. Most templates only add to it as the
conversation goes on, so that one text holds every reply. Others rewrite the past: Qwen3's drops
earlier reasoning, and Mistral's moves the tools and the system prompt to the last question. A reply
that the whole conversation does not show as it was written then takes a text that ends with it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from gradgate.data.chat.escaping import Rendered
from gradgate.data.chat.reasoning import is_whole
from gradgate.data.chat.renderer import Renderer
from gradgate.data.chat.replies import Span
from gradgate.data.rows.messages import Conversation, Message, is_trained
from gradgate.formats.row import RowError

LONGEST = 2**26  # characters in all texts of a conversation that takes several


class Text(NamedTuple):
    """A rendered conversation, with the spans of its replies."""

    written: Rendered
    replies: list[Span]


class _Prompt(NamedTuple):
    context: Rendered  # up to the end of the reply's header
    prefill: str  # what follows that, such as "<think>\n"


class Contexts:
    """The texts that one conversation is trained as. Replies are numbered from 0."""

    def __init__(self, renderer: Renderer, conversation: Conversation) -> None:
        self._renderer, self._conversation = renderer, conversation
        self._replies, self._reasoning = conversation.replies, renderer.reasoning
        self._turns = [n for n, m in enumerate(conversation.messages) if m["role"] == "assistant"]
        written = renderer.write(conversation)
        self.whole = Text(written, renderer.replies(written, len(self._replies)))

    def texts(self, is_append_only: bool) -> list[Text]:
        """The fewest texts that hold each trained reply once, each with the spans that it trains.

        With `is_append_only`, the contexts are known to be right as long as every reply is whole.
        """
        left = [number for number, reply in enumerate(self._replies) if is_trained(reply)]
        if is_append_only and all(self._are_whole(self.whole)):
            return [_only(self.whole, left)]
        texts: list[Text] = []
        while left:
            text, shown = self.whole, [] if texts else self._shown(self.whole, left)
            if left[-1] not in shown:
                text = self._ending_with(left[-1])
                shown = [*self._shown(text, left[:-1]), left[-1]]
            texts.append(_only(text, shown))
            left = sorted({*left} - {*shown})
            if left and sum(len(each.written.text) for each in texts) > LONGEST:
                raise RowError(
                    "the chat template rewrites earlier turns, so the replies take examples of "
                    f"their own, with more than {LONGEST:,} characters in all; split the row"
                )
        return texts[::-1]

    def is_append_only(self) -> bool:
        """Whether the whole conversation's text has every reply, whole, after its own prompt."""
        numbers = range(len(self._replies))
        return len(self._shown(self.whole, numbers)) == len(numbers)

    def _shown(self, text: Text, numbers: Sequence[int]) -> list[int]:
        """The numbers of the replies that are whole in the text, and follow their prompts."""
        shown, wanted = [], {*numbers}
        for are_whole, run in groupby(enumerate(self._are_whole(text)), lambda pair: pair[1]):
            if are_whole:
                alike = sorted((number for number, _ in run if number in wanted), key=self._cue)
                for _, group in groupby(alike, self._cue):
                    shown += self._prompted(text, [*group])
        return sorted(shown)

    def _cue(self, number: int) -> str:
        """The role of the turn before a reply, on which its prompt's ending may depend."""
        at = self._turns[number]
        return str(self._conversation.messages[at - 1]["role"]) if at else ""

    def _are_whole(self, text: Text) -> Iterator[bool]:
        for reply, (start, end) in zip(self._replies, text.replies, strict=False):
            yield is_whole(reply, text.written.text[start:end])

    def _prompted(self, text: Text, numbers: list[int]) -> list[int]:
        """The replies that follow their prompts, out of whole ones that have the same cue.

        A template rewrites the past up to some turn, so they are found by bisection. A prompt for
        each would take quadratic time.
        """
        if len(numbers) <= 2:
            return [number for number in numbers if self._follows_prompt(text, number)]
        ends = self._prompted(text, [numbers[0], numbers[-1]])
        if len(ends) != 1:
            return numbers if ends else []
        half = len(numbers) // 2
        return self._prompted(text, numbers[:half]) + self._prompted(text, numbers[half:])

    def _follows_prompt(self, text: Text, number: int) -> bool:
        if not (prompt := self._prompt(number)):
            return True
        start, written = text.replies[number][0], text.written.text
        if written[:start].rstrip() != prompt.context.text.rstrip():
            return False
        if written.startswith(prompt.prefill, start):
            return True
        last, replies = self._as_last(number, self._replies[number])  # it may lack the prefill too
        reply = self._reasoning.prefilled(last[replies[-1][0] :], prompt.prefill)
        return not reply.text.startswith(prompt.prefill)

    def _ending_with(self, number: int) -> Text:
        """Render the conversation up to this reply, with the reply whole and after its prompt."""
        for form in self._reasoning.forms_of(self._replies[number]):
            written, replies = self._as_last(number, form)
            start, end = replies[-1]
            if is_whole(form, written.text[start:end]):
                break
        else:
            raise RowError(
                f"the chat template leaves out some of turn {self._turns[number] + 1}'s text; "
                "change the turn or give --chat-template"
            )
        if prompt := self._prompt(number):
            header = written[len(written.text[:start].rstrip()) : start]  # its white space
            context = prompt.context[: len(prompt.context.text.rstrip())]
            reply = self._reasoning.prefilled(written[start:], prompt.prefill)
            written = Rendered.joined(context, header, reply)
        return Text(written, self._renderer.replies(written, number + 1))

    def _as_last(self, number: int, reply: Message) -> Text:
        """Render the turns before reply `number`, followed by `reply`."""
        written = self._renderer.write(self._before(number, reply))
        return Text(written, self._renderer.replies(written, number + 1))

    def _prompt(self, number: int) -> _Prompt | None:
        """The prompt for a reply, or None if no question precedes it or no header opens it."""
        if self._cue(number) not in ("user", "tool"):
            return None
        written = self._renderer.write(self._before(number), generation_prompt=True)
        earlier = self._renderer.replies(written, number, is_prompt=True)
        end = self._renderer.delimiters.opening(written.escaped, earlier[-1][1] if earlier else 0)
        return None if end is None else _Prompt(written[:end], written.text[end:])

    def _before(self, number: int, *more: Message) -> Conversation:
        earlier = self._conversation.messages[: self._turns[number]]
        return replace(self._conversation, messages=[*earlier, *more])


def _only(text: Text, numbers: Sequence[int]) -> Text:
    return Text(text.written, [text.replies[number] for number in numbers])
