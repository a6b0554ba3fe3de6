"""Lists every mutant of the kernels and headers, and draws a sample of them.

The rules are regular expressions. They rely on the kernels' layout, in which only a binary operator
has a space on both sides. What they get wrong does not compile, and is not counted.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from gradgate.gpu.sources import KERNELS, digest
from gradgate.parity.mutants.mutant import Mutant

Change = tuple[int, int, str]  # from where to where, and the new text

# Comments, directives, and whatever either the emulator or a GPU does not compile.
# A kernel without its wait for earlier ones is not launched early, and so is only slower.
_SKIPPED = re.compile(
    r"#ifndef EMULATED(?s:.*?)#endif|#.*(?:defined\(HAS_STMATRIX|__CUDA_ARCH__ >)(?s:.*?)#else"
    r"|//.*|#(?:.*\\\n)*.*|static_assert.*|__(?:launch_bounds|cluster_dims)__\(.*?\)"
    r'|ELEMENTWISE_OPERATOR.*|"C"|(?<=\n  )wait_for_earlier_kernels\(\);'
)

OPERATORS = {
    "+": ["-"], "-": ["+"], "*": ["+"], "/": ["*"], "%": ["/"], "<<": [">>"], ">>": ["<<"],
    "&": ["|"], "|": ["&"], "^": ["|"], "&&": ["||"], "||": ["&&"],
    "+=": ["-=", "="], "-=": ["+=", "="], "*=": ["="], "/=": ["*="], "^=": ["|="], "|=": ["="],
}  # fmt: skip
COMPARISONS = {
    "<": ["<=", ">="], "<=": ["<", ">"], ">": [">=", "<="], ">=": [">", "<"],
    "==": ["!="], "!=": ["=="],
}  # fmt: skip
FUNCTIONS = {
    "fmaxf": "fminf",
    "Sum": "Max",
    "Max": "Sum",
    "fabsf": "",
    "rsqrtf": "sqrtf",
    "min": "",
}
INDICES = {
    "threadIdx": "blockIdx", "blockIdx": "threadIdx", "blockDim": "gridDim", "gridDim": "blockDim",
    "lane_index": "warp_index", "warp_index": "lane_index",
    "row_of": "column_of", "column_of": "row_of",
}  # fmt: skip

# The types that hold several floats.
_VALUES = r"(?:Values|RegTile)<[^;=(]*>|Vec|Run|Fragment|Tile|RegTile|Per(?:Row|WarpRow|Channel)"
CLAMPED = "fminf(fmaxf({}, -30), 30)"
NARROWED = {
    "i64": "int({})",
    "int": "u8({})",
    "u32": "u8({})",
    "double": "float({})",
    "float": "low_bf16(pack_bf16({}, 0))",
}


def sample(seed: int) -> list[Mutant]:
    """All mutants in a random order. An edit moves none but those of the lines that it changes."""
    return sorted(every_mutant(), key=lambda mutant: digest(str(seed), mutant.name))


def every_mutant() -> Iterator[Mutant]:
    for file in sorted(KERNELS.glob("*.cu*")):
        yield from mutants_of(file.name, file.read_text("utf-8"))


def mutants_of(file: str, text: str) -> Iterator[Mutant]:
    code = _SKIPPED.sub(lambda skipped: re.sub(".", " ", skipped[0]), text)
    seen = Counter[str]()
    for kind, rule in RULES.items():
        for start, end, new in rule(code):
            before, after = code[:start].rpartition("\n")[2], code[end:].partition("\n")[0]
            key = "".join(f"{before}«{code[start:end]}→{new}»{after}".split())
            seen[key] += 1
            name = f"{file}:{digest(key, str(seen[key]))[:8]}"
            yield Mutant(name, kind, file, start, end, new)


def _operators(code: str) -> Iterator[Change]:
    yield from _binary(code, OPERATORS)
    yield from _renamed(code, FUNCTIONS)
    yield from _matches(code, r"(?<![\w)\]-])[-!](?=[\w(])", lambda _: [""])
    yield from _matches(code, r"\+\+|--", lambda old: ["--" if old == "++" else "++"])


def _comparisons(code: str) -> Iterator[Change]:
    yield from _binary(code, COMPARISONS)
    for condition in re.finditer(r"\bif \(", code):
        yield condition.end(), _expression_end(code, condition.end()), "true"


def _constants(code: str) -> Iterator[Change]:
    yield from _matches(code, r"(?<![\w.])\d+(?=u?\b(?!\.))", _neighbours)
    yield from _matches(code, r"\b0x[\da-fA-F]+\b", lambda old: [hex(int(old, 16) >> 1)])
    yield from _matches(code, r"\b\d+(?=[.e])[\d.]*(?:e-?\d+)?f?", lambda old: [f"({old} / 2)"])
    yield from _renamed(code, {"true": "false", "false": "true"})


def _indices(code: str) -> Iterator[Change]:
    yield from _renamed(code, INDICES)
    for bracket in re.finditer(r"(?<=[\w\])])\[(?!\])", code):
        start, end = bracket.end(), _expression_end(code, bracket.end())
        # A literal is a constant's site, and an array's size is no index.
        if not re.fullmatch(r"[\dA-Z_ */+]+", index := code[start:end]):
            yield from ((start, end, "0"), (start, end, f"({index}) + 1"))


def _dropped_statements(code: str) -> Iterator[Change]:
    declaration = r"(?!else |if |for )[\w:]+(?:<.*>)?[&*]? [&*\[]?\w"
    for line in re.finditer(rf"(?m)^ +(?!{declaration}|[ }}]|for |else |return )(.*;) *$", code):
        if code[: line.start()].rstrip()[-1] in ";{})":
            yield *line.span(1), ";"


def _clamps(code: str) -> Iterator[Change]:
    for start, end in _initialisers(code, "float"):
        yield start, end, CLAMPED.format(code[start:end])
    loads = (
        (load.start(), _expression_end(code, load.end()) + 1)
        for load in re.finditer(r"(?<!= )\bload<\w+>\(", code)
    )
    for start, end in (*_initialisers(code, _VALUES), *loads):
        yield start, end, _mapped(code[start:end], CLAMPED)


def _narrowed_types(code: str) -> Iterator[Change]:
    yield from _matches(code, r"\b[iu]64(?=\()", lambda _: ["int"])
    for type_, narrowed in NARROWED.items():
        for start, end in _initialisers(code, type_):
            yield start, end, narrowed.format(code[start:end])
    for start, end in _initialisers(code, _VALUES):
        yield start, end, _mapped(code[start:end], NARROWED["float"])


RULES = {
    "operator": _operators,
    "comparison": _comparisons,
    "constant": _constants,
    "index": _indices,
    "dropped statement": _dropped_statements,
    "clamp": _clamps,
    "narrowed type": _narrowed_types,
}


def _matches(code: str, pattern: str, replace: Callable[[str], list[str]]) -> Iterator[Change]:
    for found in re.finditer(pattern, code):
        yield from ((*found.span(), new) for new in replace(found[0]))


def _binary(code: str, table: dict[str, list[str]]) -> Iterator[Change]:
    return _matches(code, rf"(?<= )(?:{'|'.join(map(re.escape, table))})(?=\s)", table.__getitem__)


def _renamed(code: str, table: dict[str, str]) -> Iterator[Change]:
    return _matches(code, rf"\b(?:{'|'.join(table)})\b", lambda old: [table[old]])


def _neighbours(number: str) -> list[str]:
    return [str(n) for n in (int(number) + 1, int(number) - 1) if n >= 0]


def _mapped(values: str, function: str) -> str:
    return f"map({values}, [](float e_) {{ return {function.format('e_')}; }})"


def _initialisers(code: str, type_: str) -> Iterator[tuple[int, int]]:
    """Where each variable of this type gets its first value, unless that is a small number."""
    for declaration in re.finditer(rf"(?<!constexpr )\b(?:{type_}) (?=\w+ =)", code):
        end = declaration.end()
        while variable := re.compile(r",?\s*\w+ =\s+").match(code, end):
            start, end = variable.end(), _expression_end(code, variable.end())
            if not re.fullmatch(r"\d\d?|[A-Z_]+", code[start:end]):
                yield start, end


def _expression_end(code: str, start: int) -> int:
    """The place of the comma, semicolon or bracket that ends the expression."""
    depth = 0
    for mark in re.compile(r"[(\[{,;}\])]|(?<=\w)<|(?<![ >-])>").finditer(code, start):
        depth += (mark[0] in "([{<") - (mark[0] in ")]}>")
        if depth < 0 or (depth == 0 and mark[0] in ",;"):
            return mark.start()
    return len(code)
