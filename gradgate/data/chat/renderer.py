"""Rendering conversations with one chat template, and locating the replies in the text."""

from contextlib import suppress
from functools import cached_property
from itertools import islice

from gradgate.data.chat.escaping import REPLY_TAGS, Escaper, Rendered, is_escaped_copy
from gradgate.data.chat.parts import typed_roles, with_parts
from gradgate.data.chat.reasoning import ReasoningSyntax
from gradgate.data.chat.replies import PREFIX, Delimiters, Span
from gradgate.data.chat.sandbox import Template
from gradgate.data.rows.messages import Conversation, Message
from gradgate.formats.row import RowError
from gradgate.tokenization.tokenizer import Tokenizer

_RESULT_TAGS = {"<tool_response>", "</tool_response>"}  # Qwen3 takes them in a user's turn too
_NOT_DELIMITED = (
    "the chat template does not write each of these replies between its usual header and end "
    "marker; change the turns or give --chat-template"
)


class Renderer:
    """Renders conversations with one template, and finds the replies in the text.

    For a row without tools, a template that `needs_tools` is given an empty list, and others None.
    """

    def __init__(self, template: Template, tokenizer: Tokenizer, needs_tools: bool) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._no_tools: list[object] | None = [] if needs_tools else None

    @property
    def delimiters(self) -> Delimiters:
        if isinstance(self._delimiters, str):
            raise RowError(self._delimiters)
        return self._delimiters

    @property
    def problem(self) -> str | None:
        """Why no reply can be found in the template's output, or None if they can."""
        return self._delimiters if isinstance(self._delimiters, str) else None

    @cached_property
    def _delimiters(self) -> Delimiters | str:
        """The delimiters, or why there are none, which is cached too as it may take seconds."""
        try:
            return Delimiters.of(self._render_text, self._tokenizer.special)
        except RowError as problem:
            return str(problem)

    @cached_property
    def reasoning(self) -> ReasoningSyntax:
        with suppress(RowError):  # a prompt needs no delimiters
            return ReasoningSyntax.of(self._render_text, self.delimiters)
        return ReasoningSyntax()

    @cached_property
    def escaper(self) -> Escaper:
        """The escaper of special tokens, added tokens that stand between turns, and headers."""
        controls, others = {*self._tokenizer.special}, []
        with suppress(RowError):  # a prompt needs no delimiters
            others = [text.strip() for text in (*self.delimiters.headers, *self.delimiters.ends)]
            controls |= (
                self.delimiters.tags.intersection(self._tokenizer.added) - REPLY_TAGS - _RESULT_TAGS
            )
        return Escaper(controls, others)

    def render(self, conversation: Conversation, generation_prompt: bool) -> str:
        if self.reasoning.place == "part":
            conversation = with_parts(conversation, (), thinking=True)
        return self._render_text(conversation, generation_prompt)

    def _render_text(self, conversation: Conversation, generation_prompt: bool) -> str:
        """Render with the turns' texts as strings or typed parts, whichever the template takes."""
        if self._typed_roles:
            conversation = with_parts(conversation, self._typed_roles)
        return self._render(conversation, generation_prompt)

    @cached_property
    def _typed_roles(self) -> frozenset[str]:
        return typed_roles(self._render)

    def _render(self, conversation: Conversation, generation_prompt: bool) -> str:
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

    def write(self, conversation: Conversation, generation_prompt: bool = False) -> Rendered:
        """Render the conversation both as it is and escaped, and insert what replies would lose."""
        text, escaped = self.render(conversation, generation_prompt), self.escaper(conversation)
        other = text if escaped == conversation else self.render(escaped, generation_prompt)
        if not is_escaped_copy(other, text):
            raise RowError(
                "a turn spells out a special token or a header, and the chat template acts on it; "
                "change the turn or give --chat-template"
            )
        written = Rendered(text, other)
        pairs = zip(conversation.replies, escaped.replies, strict=True)
        prefixes = [Rendered(*map(self._prefix, pair)) for pair in pairs]
        if not any(prefix.text for prefix in prefixes):
            return written
        parts, at = [], 0
        spans = self.replies(written, len(prefixes), is_prompt=True)
        for prefix, (start, end) in zip(prefixes, spans, strict=True):
            place = start + self.reasoning.end_in(other[start:end])
            parts += [written[at:place], prefix]
            at = place
        return Rendered.joined(*parts, written[at:])

    def _prefix(self, reply: Message) -> str:
        return self.reasoning.insertion(reply) + str(reply.get(PREFIX, ""))

    def replies(self, written: Rendered, count: int, is_prompt: bool = False) -> list[Span]:
        """The spans of the text's `count` replies. A prompt's last header may open one more."""
        found = [*islice(self.delimiters.replies(written.escaped), count if is_prompt else None)]
        if len(found) != count:
            raise RowError(_NOT_DELIMITED)
        return found
