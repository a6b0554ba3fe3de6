"""What a chat template writes around the turns of a prompt, inferred from made-up conversations."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import cycle, product
from typing import NamedTuple, Self

from gradgate.data.chat.replies import any_of, placeholder
from gradgate.formats.row import RowError

SYSTEM = placeholder(0)  # stands for the system prompt within a gap
DATE = re.compile(r"XqDate\((.*?)\)qX")  # and this for today's date, in a format of strftime

Clock = Callable[[str], str]  # a template's `strftime_now`
# Takes a system prompt or None, and the texts of the user and the assistant in turn.
Render = Callable[[str | None, Sequence[str], Clock], str]

# What a template may do to a turn's text.
CLEANERS: dict[str, Callable[[str], str]] = {
    "": str,
    "trim": str.strip,
    "trim_end": str.rstrip,
    "trim_first_breaks": lambda text: text.lstrip("\n"),
    "squeeze": lambda text: re.sub(r"(\r?\n)+", "\n", text).strip(),
}
_ROLES = ("system", "user", "assistant")
_MOST_TURNS = 9
_ANY_DAY = datetime(2031, 7, 19)


class Gaps(NamedTuple):
    """The text before each kind of turn, and after the last question."""

    only_question: str
    first_question: str
    later_question: str
    last_question: str
    reply: str
    end: str

    @classmethod
    def of(cls, render: Render, system: str | None) -> Self:
        def gaps(turns: int) -> list[str]:
            texts = _texts(turns)
            found = re.split(any_of(texts), render(system, texts, "XqDate({})qX".format))
            if len(found) != turns + 1:
                raise RowError("it does not write each turn once")
            return found

        (only, _), (first, reply, later, _, last, end) = gaps(1), gaps(5)
        return cls(only, first, later, last, reply, end)

    def without_start(self, start: str) -> Self:
        only, first, *others = self
        return type(self)(only.removeprefix(start), first.removeprefix(start), *others)

    def around(self, turns: int) -> list[str]:
        if turns == 1:
            return [self.only_question, self.end]
        middle = [self.reply, self.later_question] * (turns // 2 - 1)
        return [self.first_question, *middle, self.reply, self.last_question, self.end]


@dataclass(frozen=True)
class PromptForm:
    """A template's gaps without and with a system prompt, and the name of each role's cleaner."""

    plain: Gaps
    with_system: Gaps
    cleaners: dict[str, str]

    @classmethod
    def of(cls, render: Render) -> Self:
        """Infer the form, and try it on other conversations. A RowError says why there is none."""
        gaps = Gaps.of(render, None), Gaps.of(render, SYSTEM)
        probes = [
            (system, [*map(_untidy, _texts(turns))])
            for system in (None, _untidy(SYSTEM))
            for turns in range(1, _MOST_TURNS + 1, 2)
        ]
        expected = [render(*probe, _ANY_DAY.strftime) for probe in probes]
        for names in product(CLEANERS, repeat=len(_ROLES)):
            form = cls(*gaps, dict(zip(_ROLES, names, strict=True)))
            if [form._prompt(*probe) for probe in probes] == expected:
                return form
        raise RowError("what it writes depends on a turn's text or number, or computes a date")

    def _prompt(self, system: str | None, texts: Sequence[str]) -> str:
        of_system, *others = (CLEANERS[self.cleaners[role]] for role in _ROLES)
        gaps = (self.with_system if system else self.plain).around(len(texts))
        cleaned = [clean(text) for clean, text in zip(cycle(others), texts)]
        gaps = [DATE.sub(lambda found: _ANY_DAY.strftime(found[1]), gap) for gap in gaps]
        filled = (gap.replace(SYSTEM, of_system(system or "")) for gap in gaps)
        return "".join(gap + text for gap, text in zip(filled, [*cleaned, ""], strict=True))


def _texts(turns: int) -> list[str]:
    return [placeholder(number) for number in range(1, turns + 1)]


def _untidy(text: str) -> str:
    return f'\n {text} <b> "Ünd"\r\n\n\n\tso  on. \n'
