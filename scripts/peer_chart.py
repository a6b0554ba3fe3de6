"""The chart of gradgate's times beside the best peers', as SVG."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

LEFT, BAR, WIDTH, ROW, TOP = 160, 380, 860, 46, 44  # pixels
OURS, THEIRS = "#0e7490", "#b8c0cc"


class Comparison(NamedTuple):
    workload: str
    ours: str
    ms: float
    peer: str
    peer_ms: float


def chart(title: str, rows: Sequence[Comparison]) -> str:
    """Draw a pair of bars for each workload, scaled so that the slower has the full length."""
    height = TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
        ' font-family="sans-serif" font-size="13" fill="#1c212b">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        _text(16, 24, title, 'font-weight="bold"'),
    ]
    for number, row in enumerate(rows):
        y, scale = TOP + ROW * number, BAR / max(row.ms, row.peer_ms)
        parts.append(_text(LEFT - 10, y + 21, row.workload, 'text-anchor="end"'))
        parts += _bar(y, scale * row.ms, OURS, f"{row.ours}, {row.ms:.4g} ms")
        parts += _bar(y + 17, scale * row.peer_ms, THEIRS, f"{row.peer}, {row.peer_ms:.4g} ms")
    return "\n".join([*parts, "</svg>\n"])


def _bar(y: int, length: float, colour: str, label: str) -> list[str]:
    bar = f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="15" fill="{colour}"/>'
    return [bar, _text(LEFT + length + 6, y + 12, label)]


def _text(x: float, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(text)}</text>'
