"""Matching a file's columns, or keys, to the parts of a row, such as prompt and completion."""

import re
from collections.abc import Iterable, Mapping, Sequence

from gradgate.data.rows.kinds import (
    KINDS,
    LABELS,
    MEDIA,
    REASONING,
    SETTINGS,
    TEXT,
    TOKEN_IDS,
    Kind,
    kind_of_row,
    reasoning_column,
)
from gradgate.data.rows.train_flags import TRAIN_FLAGS, is_blank, parse_bool, words_of
from gradgate.formats.row import Object, RowError, excerpt, fold, folded
from gradgate.oracle.spec.errors import GradgateError

_CONTENTS = dict.fromkeys(key for kind in KINDS for key in (*kind.keys, *kind.optional))
_TEXTS = _CONTENTS.keys() - {*TOKEN_IDS.keys, *TOKEN_IDS.optional}
_PARTS = (*_CONTENTS, *SETTINGS)
_KNOWN = frozenset((*_PARTS, *REASONING, *MEDIA, *LABELS, *TRAIN_FLAGS))
_BOOKKEEPING = ("id", "idx", "index", "source", "category", "meta", "metadata")
_BESIDE_TEXT = frozenset((*_TEXTS, *LABELS))  # a document's other keys pass in silence
# The words of a name such as answer, model_response or output_text, but not answer_id or n_replies.
_REPLY = re.compile(
    r"(?!(n|num|number|is|has|total) )(\w+ )*"
    r"((respons|respuest|resposta|r[eé]ponse|risposta)[ae]?s?|repl(y|ies)|answers?|antwort"
    r"|ответ|回答|答案|回复|답변|gpt|generations?|generated"
    r"|completions?|continuation|outputs?|targets?|solutions?|summar(y|ies)|translations?"
    r"|assistant|chosen|rejected|ground truth|conversation)"
    r"( (text|content|message|body|\w))?"
)


class KeysError(RowError):
    """The error for a row whose keys fit no kind of row, or are ambiguous."""


def parse_columns(text: str | None) -> Mapping[str, str] | None:
    """Parse --columns, such as "prompt=Q,completion=A", into a map from part to column.

    A part that has no column, as in "label=", is ignored.
    """
    if text is None:
        return None
    columns: dict[str, str] = {}
    for pair in text.split(","):
        part, equals, name = pair.partition("=")
        allowed = _PARTS if name.strip() else _KNOWN - {key for kind in KINDS for key in kind.keys}
        if (part := fold(part)) not in allowed or not equals:
            raise GradgateError(
                f"--columns has {excerpt(pair)}, but needs PART=NAME, where PART is one of "
                f"{', '.join(_PARTS)}."
            )
        if part in columns:
            raise GradgateError(f"--columns names two columns for {part}.")
        columns[part] = name.strip()
    if not _kinds_with(named := [part for part, name in columns.items() if name]):
        raise GradgateError(
            f"--columns names {' and '.join(named)}, which no one kind of row has; the kinds are "
            f"{_listed(KINDS, {})}."
        )
    return columns


class Columns:
    """A recogniser of one file's rows. Parts that `given` leaves out go by their own names.

    The rows are of these `kinds`. The `extra` columns are wanted too, though they play no part.
    """

    def __init__(
        self,
        given: Mapping[str, str] | None,
        kinds: Sequence[Kind] = KINDS,
        extra: Iterable[str] = (),
    ) -> None:
        self._parts = set(given or ())  # no column plays one of these by its own name
        if "reasoning" in self._parts:
            self._parts.update(REASONING)
        self._given = {part: name for part, name in (given or {}).items() if name}
        self._kinds = _kinds_with(self._given, kinds)
        self._named = {*map(fold, self._given.values()), *extra}
        self.never_seen = dict.fromkeys(self._given.values())  # names that no row has had so far
        self.unused: dict[str, None] = {}  # the first keys that a row had no use for

    def is_wanted(self, name: str) -> bool:
        return fold(name) in _KNOWN or fold(name) in self._named or _is_reply(name)

    def score(self, names: list[str]) -> int:
        """Count the known names in a header. A header that fits no kind of row is a RowError."""
        self._recognised(dict.fromkeys(names), "the header has the names")
        return sum(map(self.is_wanted, set(names)))

    def recognise(self, found: Object) -> tuple[Kind, Object]:
        """The row's kind, and its values by their parts."""
        kind, row = self._recognised(found, "the row has the keys")
        for part, name in self._given.items():
            if part in row:
                self.never_seen.pop(name, None)
        if kind is TEXT and not self._given:
            _refuse_replies(row)
        if len(self.unused) < 20:
            self.unused |= {
                key: None for key in row if row[key] and self._is_unused(kind, key, row)
            }
        return kind, row

    def _is_unused(self, kind: Kind, key: str, row: Object) -> bool:
        """Whether the key is ignored although the user may expect it to be trained."""
        if (
            key in kind.keys
            or key in kind.optional
            or (key in LABELS and kind is not TEXT and parse_bool(row[key]))
        ):
            return False
        if kind is TEXT:
            return key in _BESIDE_TEXT and not self._given
        expected = (*SETTINGS, *MEDIA, *TRAIN_FLAGS, *_BOOKKEEPING)
        return fold(key) not in expected and key != reasoning_column(row)

    def _recognised(self, found: Object, subject: str) -> tuple[Kind, Object]:
        row = folded(self._renamed(found) if self._parts else found, _KNOWN)
        if kind := kind_of_row(row, self._kinds):
            return kind, row
        needed = f"needs one of {_listed(self._kinds, {})}; see --columns"
        if self._given:
            needed = f"with these --columns needs {_listed(self._kinds, self._given)}"
        raise KeysError(f"{subject} {excerpt(list(found))}, but {needed}")

    def _renamed(self, found: Object) -> Object:
        """Rename the given columns to their parts, by an exact match or else in any case."""
        chosen = {}
        for part, name in self._given.items():
            alike = (key for key in found if fold(key) == fold(name))
            if (key := name if name in found else next(alike, None)) is not None:
                chosen[part] = key
        taken = set(chosen.values())
        rest = {k: v for k, v in found.items() if k not in taken and fold(k) not in self._parts}
        return rest | {part: found[key] for part, key in chosen.items()}


def holds_text(name: str) -> bool:
    """Whether a column of this name would hold a prompt, a reply or a document."""
    return fold(name) in _TEXTS or _is_reply(name)


def _is_reply(name: str) -> bool:
    return bool(_REPLY.fullmatch(" ".join(words_of(name))))


def _refuse_replies(row: Object) -> None:
    """Refuse a reply beside "text", which may be its prompt or a document of its own."""
    for key, value in row.items():
        if _is_reply(key) and not is_blank(value):
            name = excerpt(key)
            raise KeysError(
                f'the row has {name} beside "text", which is ambiguous; give --columns '
                f"question=text,answer={name} to train the reply, or --columns text=text to train "
                "the text alone"
            )


def _kinds_with(parts: Iterable[str], kinds: Sequence[Kind] = KINDS) -> list[Kind]:
    def parts_of(kind: Kind) -> set[str]:
        return {*kind.keys, *kind.optional, *(() if kind in (TEXT, TOKEN_IDS) else SETTINGS)}

    return [kind for kind in kinds if parts_of(kind).issuperset(parts)]


def _listed(kinds: Iterable[Kind], names: Mapping[str, str]) -> str:
    return ", ".join("/".join(names.get(key, key) for key in kind.keys) for kind in kinds)
