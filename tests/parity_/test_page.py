"""The HTML report."""

import base64
import io
import math
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from gradgate.parity.compare.kinds import COSINE, MODEL, OPS
from gradgate.parity.compare.metric import Check, Origin, compare, compare_direction
from gradgate.parity.compare.position import Frame
from gradgate.parity.gate.cases import QWEN3_LORA, RAGGED
from gradgate.parity.report.layers import layers_of
from gradgate.parity.report.page import MOST_MAPS, plots, render_page
from gradgate.parity.report.results import CaseResult


class Page(HTMLParser):
    def __init__(self, cases, title="a run"):
        super().__init__()
        self.html, self.tags, self.texts = render_page(title, cases), [], []
        self.feed(self.html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def case(name, *checks, kind=MODEL, layers=()):
    return CaseResult(name, "strict", {kind: list(checks)}, layers)


def wrong_at(index, name="y"):
    expected = np.ones((2, 20, 2, 8))
    got = expected.copy()
    got[index] += 0.05
    return compare(name, got, expected, 1e-3, frame=Frame(("batch", "token", "head", "channel")))


def test_the_verdict_and_the_culprit_come_first_and_failing_cases_are_open():
    page = Page([case("good", Check("y", 0, 1e-3)), case("bad", wrong_at((1, 15, 1, 3)))])
    position = "batch 1, token 15, head 1, channel 3 (the last of a 16-token tile)"
    order = [page.texts.index(text) for text in ("✕ Failed", position, "bad", "good")]
    assert order == sorted(order)
    assert ["open" in details for details in page.all("details")] == [True, False]


@pytest.mark.parametrize("cases", [[], [CaseResult("empty", "fast", {})], [case("empty")]])
def test_nothing_checked_is_no_pass(cases):
    assert "✕ Failed" in Page(cases).texts


def test_the_map_shows_the_wrong_cell_between_labelled_axes():
    page = Page([case("bad", wrong_at((1, 15, 1, 3)))])
    image = base64.b64decode(page.all("img")[0]["src"].removeprefix("data:image/png;base64,"))
    cells = np.array(Image.open(io.BytesIO(image)))
    assert cells.shape == (16, 40)
    assert np.argwhere(cells).tolist() == [[8 + 3, 20 + 15]]
    assert cells.max() == 3  # 10 to 100 times the bound
    assert {"batch 0", "batch 1", "head 0", "head 1", "tile edge"} <= set(page.texts)
    tiles = next(path["d"] for path in page.all("path") if path.get("class") == "tiles")
    assert tiles == "M40 0v100M50 0v100M90 0v100"


def test_a_gradient_that_points_the_wrong_way_has_a_map(rng):
    expected = rng.normal(size=(6, 5))
    check = compare_direction("w", expected * [1, 1, -1, 1, 1], expected, 1e-3)
    assert "only column 2" in check.error_map.pattern
    assert Page([case("bad", check, kind=COSINE)]).all("img")


def test_errors_lie_on_a_log_scale_with_room_for_zero_and_nan():
    errors = 0, 1e-300, 1e-5, 1e-4, 1e-3, 1e-2, 1e300, math.inf
    checks = [Check(f"x{i}", error, 1e-3) for i, error in enumerate((*errors, math.nan))]
    zero, tiny, a, b, bound, c, huge, infinite, nan = (plots.place(x.share) for x in checks)
    assert 0 < zero < tiny < a < b < bound < c < huge < infinite == nan < 100
    assert b - a == pytest.approx(c - bound, abs=0.11)
    assert {"0 / 1.0e-3", "∞ / 1.0e-3", "NaN / 1.0e-3"} <= set(Page([case("c", *checks)]).texts)


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (RAGGED, ["rwkv.emb.weight", "moba.0.ln1.bias", "rwkv.blocks.1.att.w0", "loss"]),
        (
            QWEN3_LORA,
            [f"base_model.model.model.layers.{i}.mlp.up_proj.lora_A.weight" for i in "01"],
        ),
    ],
)
def test_layers_are_plotted_in_the_order_they_run(config, names):
    checks = [Check(name, 1e-5, 1e-3) for name in reversed(names)]
    [(_, rows)] = plots.panels(case("model", *checks, layers=layers_of(config)))
    assert [row.worst.name for row in rows] == names


def test_text_stays_text_and_nothing_is_fetched():
    text = '<script src="x">&'
    page = Page([case(text, wrong_at(0, text), Check(text + "!", math.inf, 1, text))], text)
    assert text in page.texts
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert all(image["src"].startswith("data:") for image in page.all("img"))
    assert not re.search(r"https?:|url\(|@import|href", page.html)


def test_a_report_as_large_as_the_gates_is_a_small_file_with_every_tensor(rng):
    layers = tuple(f"rwkv.blocks.{i}" for i in range(3))
    weights = [f"{layer}.att.weight{i}" for layer in layers for i in range(22)]
    results = [(f"some_op{i}_backward", f"dx{j}") for i in range(8) for j in range(3)]

    def passing(name, origin=None):
        return Check(name, 10 ** rng.uniform(-8, -4), 1e-3, origin=origin)

    def groups():
        ops = [passing(f"{op}.{result}", Origin(op, 0, "backward")) for op, result in results]
        return {MODEL: [passing(name) for name in weights], OPS: ops}

    cases = [CaseResult(f"case {number}", "strict", groups(), layers) for number in range(112)]
    page = Page(cases)
    assert "✓ Passed" in page.texts
    assert len(page.all("p")) == sum(len(case.checks) for case in cases) > 10_000
    assert len(page.html.encode()) < 1 << 20


def test_a_gate_that_fails_everywhere_is_cut_short(rng):
    frame, expected = Frame(("batch", "token", "channel")), rng.normal(size=(3, 139, 128))
    noise = compare("y", expected + rng.lognormal(-8, 2, expected.shape), expected, 1e-3, 0, frame)
    checks = [Check(f"y{i}", noise.error, 1e-3, error_map=noise.error_map) for i in range(30)]
    page = Page([case(f"case {number}", *checks) for number in range(46)])
    assert 46 * 4 <= len(page.all("img")) <= MOST_MAPS + 1
    assert sum(text.startswith("26 more failing tensors") for text in page.texts) == 46
    assert len(page.html.encode()) < 2 << 20
