"""The prompts of data files, encoded, each with what its answers repeat of its row."""

import warnings
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gradgate.data.rows.columns import KeysError, parse_columns
from gradgate.data.rows.messages import Conversation
from gradgate.data.rows.prompts import PromptRow, read_prompts
from gradgate.formats.row import RowError, place, refusal
from gradgate.generation.generator import Generator
from gradgate.generation.prompts import Prompt
from gradgate.options.inference import AnswerOptions
from gradgate.oracle.spec.errors import GradgateError
from gradgate.terminal import plural

_SHOWN = 10  # bad rows in a warning
_REPLIES = ("completion", "answer", "output", "response")


class Question(NamedTuple):
    prompt: Prompt
    row: dict[str, Any]


def read_questions(
    generator: Generator, files: Sequence[Path], options: AnswerOptions
) -> Iterator[Question]:
    """Yield the files' prompts in order. A bad row is an error, unless the options skip it."""
    bad: list[str] = []
    for path in files:
        columns = parse_columns(options.columns) or _columns_of_the_run(generator, path)
        for count, (line, row) in enumerate(read_prompts(path, columns)):
            try:
                if isinstance(row, RowError):
                    raise row
                yield Question(_encoded(generator, row), _repeated(row))
            except RowError as problem:
                if options.skip_bad_rows:
                    bad.append(f"{place(path, line)}: {problem}.")
                elif isinstance(problem, KeysError) and not count:
                    raise GradgateError(f"{place(path, line)}: {problem}.") from None
                else:
                    raise refusal(path, line, problem) from None
    if bad:
        more = [f"and {len(bad) - _SHOWN:,} more."] * (len(bad) > _SHOWN)
        lines = [f"Skipped {plural(len(bad), 'bad row')}:", *bad[:_SHOWN], *more]
        warnings.warn("\n  ".join(lines), stacklevel=2)


def _columns_of_the_run(generator: Generator, path: Path) -> Mapping[str, str] | None:
    """The --columns that the model was trained with, if the file has them or their prompts'."""
    whole = parse_columns(generator.model.run_option("columns")) or {}
    unanswered = {part: name for part, name in whole.items() if part not in _REPLIES}
    for columns in filter(None, (whole, unanswered)):
        with suppress(GradgateError), warnings.catch_warnings(action="ignore"):
            if sum(not isinstance(row, RowError) for _, row in read_prompts(path, columns)):
                return columns
    return None


def _encoded(generator: Generator, row: PromptRow) -> Prompt:
    """The row's prompt, in 4 bytes a token. --chat and --raw decide for a text or a lone turn."""
    encoder, chat, given = generator.encoder, generator.options.chat, row.prompt
    if chat is False and isinstance(given, Conversation) and len(given.messages) == 1:
        given = given if given.tools else given.messages[0]["content"]
    size = generator.model.source.config.vocab_size
    if isinstance(given, list) and not (given and 0 <= min(given) <= max(given) < size):
        raise RowError(f"a prompt needs some ids, all from 0 to {size - 1}")
    if isinstance(given, str) and row.is_text and not chat:
        prompt = encoder.text(given)
    else:
        prompt = encoder.encode_row(given)
    return prompt._replace(ids=array("i", prompt.ids))


def _repeated(row: PromptRow) -> dict[str, Any]:
    given = row.prompt
    values = {"id": row.id, "prompt": given}
    if isinstance(given, Conversation):
        values |= {"prompt": given.messages, "tools": given.tools or None}
    return {k: v for k, v in (values | {"reference": row.reference}).items() if v is not None}
