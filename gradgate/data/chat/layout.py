"""One chat template with a tokenizer: what it writes, and where the replies are in that."""

from contextlib import suppress
from functools import cached_property
from itertools import islice

from gradgate.data.chat.defacing import REPLY_TAGS, Defacer, Written
from gradgate.data.chat.replies import Frame, Span
from gradgate.data.chat.sandbox import Template
from gradgate.data.rows.messages import Conversation
from gradgate.formats.row import RowError
from gradgate.tokenization.tokenizer import Tokenizer

# A key of a reply: text that the template would leave out, and that goes right after the header.
LEAD = "gradgate.lead"

_RESULT_TAGS = {"<tool_response>", "</tool_response>"}  # Qwen3 takes them in a user's turn too
_UNUSUAL = (
    "the chat template does not write each of these replies between its usual header and end "
    "marker; change the turns or give --chat-template"
)


class Layout:
    """Renders conversations with one template, and finds the replies in the text.

    For a row without tools, a template that `needs_tools` is given an empty list, and others None.
    """

    def __init__(self, template: Template, tokenizer: Tokenizer, needs_tools: bool) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._no_tools: list[object] | None = [] if needs_tools else None

    @property
    def frame(self) -> Frame:
        if isinstance(self._frame, str):
            raise RowError(self._frame)
        return self._frame

    @property
    def problem(self) -> str | None:
        """Why no reply can be found in what it writes, if that is so."""
        return self._frame if isinstance(self._frame, str) else None

    @cached_property
    def _frame(self) -> Frame | str:
        """The frame, or why there is none. That is cached too, as it may have taken seconds."""
        try:
            return Frame.of(self.render, self._tokenizer.special)
        except RowError as problem:
            return str(problem)

    @cached_property
    def defacer(self) -> Defacer:
        """Control tokens are the special ones, and those added ones that stand between turns."""
        controls, others = {*self._tokenizer.special}, []
        with suppress(RowError):  # a prompt needs no frame
            others = [text.strip() for text in (*self.frame.headers, *self.frame.ends)]
            controls |= (
                self.frame.tags.intersection(self._tokenizer.added) - REPLY_TAGS - _RESULT_TAGS
            )
        return Defacer(controls, others)

    def render(self, conversation: Conversation, generation_prompt: bool) -> str:
        given = {
            "messages": conversation.messages,
            "tools": conversation.tools or self._no_tools,
            "add_generation_prompt": generation_prompt,
        }
        return self._template.render({"documents": None, **conversation.variables, **given})

    def writes(self, text: str, conversation: Conversation) -> bool:
        """Whether the template takes the conversation, and `text` is in what it makes of it."""
        with suppress(RowError):
            return text in self.render(conversation, False)
        return False

    def write(self, conversation: Conversation, generation_prompt: bool = False) -> Written:
        """The rendering, with each reply's lead."""
        text, defaced = self.render(conversation, generation_prompt), self.defacer(conversation)
        other = text if defaced == conversation else self.render(defaced, generation_prompt)
        if len(other) != len(text):
            raise RowError(
                "a turn spells out a special token or a header, and the chat template acts on it; "
                "change the turn or give --chat-template"
            )
        written = Written(text, other)
        pairs = zip(conversation.replies, defaced.replies, strict=True)
        leads = [Written(one.get(LEAD, ""), two.get(LEAD, "")) for one, two in pairs]
        if not any(lead.text for lead in leads):
            return written
        parts, at = [], 0
        spans = self.replies(written, len(leads), is_prompt=True)
        for lead, (start, _) in zip(leads, spans, strict=True):
            parts += [written[at:start], lead]
            at = start
        return Written.joined(*parts, written[at:])

    def replies(self, written: Written, count: int, is_prompt: bool = False) -> list[Span]:
        """The spans of the text's `count` replies. A prompt's last header may open one more."""
        found = [*islice(self.frame.replies(written.defaced), count if is_prompt else None)]
        if len(found) != count:
            raise RowError(_UNUSUAL)
        return found
