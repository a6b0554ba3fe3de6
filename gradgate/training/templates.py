"""How a checkpoint remembers the form of the conversations that it was trained on."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from gradgate.data.chat import Chat, read_templates
from gradgate.data.rows import Completion, read_rows
from gradgate.formats.tokenizer_config import LEARNT_FALLBACK, TEMPLATE
from gradgate.sources import Source


def companions_after(
    source: Source, chat: Chat, data: Path, template: Path | None
) -> Mapping[str, str]:
    """The source's, as they should be once it has been trained on these examples."""
    if template and (text := read_templates(template).get("default")):
        return {**source.companions, TEMPLATE: text}
    if not chat.is_own and _has_conversation(data):
        return {**source.companions, LEARNT_FALLBACK: chat.fallback}
    return source.companions


def chats(source: Source, chat: Chat) -> bool:
    return chat.is_own or LEARNT_FALLBACK in source.companions


def _has_conversation(data: Path) -> bool:
    with warnings.catch_warnings(action="ignore"):  # reading the examples has given them
        return any(not isinstance(row, str | Completion) for _, row in read_rows(data))
