"""Applies a planted bug's edit to C++ or Python source, by matching tokens rather than text.

An edit therefore survives reformatting and changed comments. It also survives renames: if its
tokens stand nowhere, it takes the one place that has them under the fewest renames.
"""

import keyword
import re
from functools import lru_cache
from typing import NamedTuple

# Strings are matched whole only so that nothing in them is taken for a comment.
_STRING = r'"(?:\\.|[^"\\\n])*"'
_IGNORED = {
    False: re.compile(rf"(//.*|/\*(?s:.*?)\*/|#pragma.*)|{_STRING}"),
    True: re.compile(rf'(#.*|"""(?s:.*?)"""|,(?=\s*[)\]}}]))|{_STRING}'),
}
_TOKEN = re.compile(r"\w+|[-+*/%&|^<>=!]=|&&|\|\||\+\+|--|\S")

# No rename gives or takes a name of the languages' own, or of CUDA's.
_RESERVED = re.compile(
    r"__\w+|(?:thread|block|grid)(?:Idx|Dim)|f?(?:abs|min|max|r?sqrt|exp|log|sin|cos|tanh?)f?"
    r"|auto|bool|const|constexpr|double|false|float|int|nullptr|self|true|unsigned|void|"
    + "|".join(keyword.kwlist)
)
NEARBY = 30  # a name that still stands within this many tokens of a place was not renamed there


class Token(NamedTuple):
    """A token of source. An attribute's `text` has its dot, so it is renamed separately."""

    text: str
    start: int
    end: int


class Match(NamedTuple):
    """The tokens of the source that an edit matches, and what its names are called there."""

    tokens: tuple[Token, ...]
    renames: dict[str, str]


@lru_cache(maxsize=64)
def tokenize(source: str, python: bool) -> tuple[Token, ...]:
    """The source's tokens, without its comments, docstrings, pragmas and trailing commas."""
    code = _IGNORED[python].sub(lambda m: " " * len(m[0]) if m[1] else m[0], source)
    tokens: list[Token] = []
    for found in _TOKEN.finditer(code):
        is_member = tokens and tokens[-1].text == "." and found[0].isidentifier()
        tokens.append(Token(f".{found[0]}" if is_member else found[0], *found.span()))
    return tuple(tokens)


def find(source: str, old: str, python: bool) -> Match:
    """The one closest match of `old`. Raises a ValueError if there is none, or several."""
    tokens, wanted = tokenize(source, python), [token.text for token in tokenize(old, python)]
    texts, size, matches = [token.text for token in tokens], len(wanted), list[Match]()
    for first in range(len(tokens) - size + 1):
        renames = _renames(wanted, texts[first : first + size])
        if renames is not None:
            nearby = texts[max(first - NEARBY, 0) : first + size + NEARBY]
            if renames.keys().isdisjoint(nearby):
                matches.append(Match(tokens[first : first + size], renames))
    fewest = min((len(match.renames) for match in matches), default=0)
    closest = [match for match in matches if len(match.renames) == fewest]
    if len(closest) != 1:
        renamed = " under other names" if fewest else ""
        raise ValueError(f"{old!r} stands {len(closest)} times{renamed}, not once")
    return closest[0]


def replace(source: str, old: str, new: str, python: bool) -> str:
    """The source with `new` for `old`. What both begin or end with stays as the source has it."""
    found, renames = find(source, old, python)
    for token in reversed(tokenize(new, python)):
        if token.text in renames:
            new = new[: token.start] + renames[token.text].lstrip(".") + new[token.end :]
    wanted = tokenize(new, python)
    before, after = ([token.text.lstrip(".") or "." for token in x] for x in (found, wanted))
    head = _in_common(before, after)
    tail = _in_common(before[head:][::-1], after[head:][::-1])
    removed, added = found[head : len(found) - tail], wanted[head : len(wanted) - tail]
    if removed:
        start, end = removed[0].start, removed[-1].end
    else:
        start = end = found[head].start if tail else found[-1].end
    text = new[added[0].start : added[-1].end] if added else ""
    return _joined(_joined(source[:start], text), source[end:])


def _renames(wanted: list[str], found: list[str]) -> dict[str, str] | None:
    """The one-to-one renaming that turns `wanted` into `found`, if there is one."""
    names: dict[str, str] = {}
    for a, b in zip(wanted, found, strict=True):
        if names.setdefault(a, b) != b or not (a == b or (_is_name(a) and _is_name(b))):
            return None
    if len(set(names.values())) < len(names):
        return None
    return {a: b for a, b in names.items() if a != b}


def _is_name(text: str) -> bool:
    return text.lstrip(".").isidentifier() and not _RESERVED.fullmatch(text)


def _in_common(a: list[str], b: list[str]) -> int:
    """How many tokens both begin with."""
    different = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(different, min(len(a), len(b)))


def _joined(left: str, right: str) -> str:
    """Both texts, with a space between them if two tokens would otherwise merge."""
    edge = left[-1:] + right[:1]
    return f"{left} {right}" if len(edge) == 2 and _TOKEN.fullmatch(edge) else left + right
