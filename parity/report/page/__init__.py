"""Renders a report as one self-contained HTML page."""

from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from gradgate.parity.report.page import maps, plots
from gradgate.parity.report.results import CaseResult

MOST_MAPS = 200  # on a page, shared by its failing cases
OPEN_CASES = 6


def render_page(title: str, cases: Sequence[CaseResult]) -> str:
    """Return the HTML, with failing cases first. `title` says what ran where."""
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": plots.number, "percent": lambda x: f"{100 * x:.4g}"}
    failed = [case for case in cases if not case.passed]
    each = MOST_MAPS // max(len(failed), 1)
    return environment.get_template("page.html").render(
        title=title,
        style=(files(__name__) / "page.css").read_text("utf-8"),
        cases=cases,
        failed=[
            (case, maps.gallery(case, each or int(number < MOST_MAPS)))
            for number, case in enumerate(failed)
        ],
        passed=[case for case in cases if case.passed],
        open_cases=OPEN_CASES,
        maps=maps,
        plots=plots,
    )
