"""A prompt's form in Go's template language, as Ollama runs it.

Each line holds only actions, and every text is a quoted string, so no layout reaches the prompt.
"""

import calendar
import re
from collections.abc import Iterator

from gradgate.export.prompt_form import DATE, SYSTEM, PromptForm
from gradgate.formats.row import RowError

_DIGITS = {"%Y": "0 4", "%m": "5 7", "%d": "8 10"}  # their places in Ollama's currentDate
_MONTHS = {"%b": calendar.month_abbr, "%B": calendar.month_name}
_ESCAPES = {'"': r"\"", "\\": r"\\", "\n": r"\n"}

# Ollama has no functions for strings, nor arithmetic. So a cleaner goes through the bytes, and
# holds each gap back until something follows it.
_CLEANER = """\
{{- define "%s" }}{{ $begun := false }}{{ $gap := "" }}{{ $before := "" }}
  {{- range $i := len $ }}{{ $c := slice (slice $ $i) 0 1 }}
    {{- if eq $c " " "\\t" "\\n" "\\v" "\\f" "\\r" }}
      {{- if %s }}{{ $gap = print $gap $c }}{{ $before = $c }}{{ end }}
    {{- else }}{{ $gap }}{{ $c }}{{ $begun = true }}{{ $gap = "" }}{{ $before = $c }}{{ end }}
  {{- end }}%s
{{- end }}"""
# By the names of `CLEANERS`: whether a byte of white space joins the gap, and what ends the text.
_CLEANERS = {
    "trim": ("$begun", ""),
    "trim_end": ("true", ""),
    "trim_first_breaks": (r'or $before (ne $c "\n")', "{{ $gap }}"),
    "squeeze": (r'and $begun (ne $c "\r") (ne (print $before $c) "\n\n")', ""),
}

_TURNS = """\
{{- $role := "" }}
{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}
  {{- if eq .Role "user" }}
    {{- if $role }}%s
    {{- else }}%s
    {{- end }}%s{{ $role = .Role }}
  {{- else if and $role (eq .Role "assistant") }}%s%s{{ $role = .Role }}
  {{- end }}
{{- end }}
{{- if eq $role "user" }}%s{{ end }}"""


def go_template(form: PromptForm) -> str:
    """The template's text. A RowError says why there is none."""
    system = _cleaned("$.System", form.cleaners["system"])

    def gap(text: str) -> str:
        return system.join("".join(_actions(part)) for part in text.split(SYSTEM))

    pairs = zip(form.with_system, form.plain, strict=True)
    only, first, later, last, reply, end = (_either("$.System", *map(gap, pair)) for pair in pairs)
    question, answer = (_cleaned(".Content", form.cleaners[role]) for role in ("user", "assistant"))
    following, opening = _either("$last", last, later), _either("$last", only, first)
    turns = _TURNS % (following, opening, question, reply, answer, end)
    used = dict.fromkeys(filter(None, form.cleaners.values()))
    cleaners = [_CLEANER % (name, *_CLEANERS[name]) for name in used]
    return "\n".join([*cleaners, turns])


def _either(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return "{{ if " + condition + " }}" + then + "{{ else }}" + otherwise + "{{ end }}"


def _cleaned(value: str, cleaner: str) -> str:
    return _action(f'template "{cleaner}" {value}' if cleaner else value)


def _actions(text: str) -> Iterator[str]:
    """Yield the actions that write a text, with today's date where it stands for that."""
    for number, part in enumerate(DATE.split(text)):
        if number % 2:
            yield from map(_date_action, re.findall("%.|[^%]+", part))
        elif part:
            yield _literal(part)


def _date_action(code: str) -> str:
    if code in _DIGITS:
        return _action(f"slice currentDate {_DIGITS[code]}")
    if code in _MONTHS:
        is_month = f"eq (slice currentDate {_DIGITS['%m']})"
        names = enumerate(_MONTHS[code][1:], 1)
        return "".join(_either(f'{is_month} "{n:02}"', name, "") for n, name in names)
    if code.startswith("%"):
        raise RowError(f"it writes the time as {code}")
    return _literal(code)


def _literal(text: str) -> str:
    """An action that writes the text. A Modelfile loses any character that is not printable."""
    escaped = (_ESCAPES.get(c, c if c.isprintable() else rf"\U{ord(c):08x}") for c in text)
    return _action(f'"{"".join(escaped)}"')


def _action(code: str) -> str:
    return "{{ " + code + " }}"
