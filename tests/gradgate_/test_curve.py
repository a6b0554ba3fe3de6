"""What a run writes to be looked at: the loss curve, and TensorBoard's events."""

import struct
import sys
from pathlib import Path

import pytest

from gradgate.formats.native.metrics import append_metrics
from gradgate.training.loop import Loop
from gradgate.training.saving import curve
from tests.gradgate_.runs import metrics

PNG = b"\x89PNG"
TINY = ("--preset", "llama-tiny", "--held-out-tokens", 9)


@pytest.fixture
def no_pictures():
    """These tests want them."""


def test_a_run_ends_with_its_picture(train):
    assert train(*TINY).err == ""
    assert Path("run/loss.png").read_bytes().startswith(PNG)


def test_a_long_run_is_drawn_as_means_without_the_steps_that_have_no_loss(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda f, *_, **__: figures.append(f))
    rows = [{"step": n, "loss": 2 * n, "tokens": 1} for n in range(1, 400)]
    rows[99]["held_out_loss"], rows[199]["held_out_loss"] = 5, 6
    rows += [
        {"step": 400, "loss": float("nan"), "tokens": 1},
        {"step": 401, "loss": 0, "tokens": 0},
    ]
    for row in rows:
        append_metrics(tmp_path / "metrics.jsonl", row)
    curve.draw(tmp_path)
    training, held_out = figures[0].axes[0].lines
    assert training.get_xydata()[[0, 1, -1]].tolist() == [[1.5, 3], [3.5, 7], [399, 798]]
    assert held_out.get_xydata().tolist() == [[100, 5], [200, 6]]
    assert held_out.get_label() == "held out: lowest 5.0000 at step 100"


def test_during_a_run_another_process_draws_and_a_failure_is_a_warning(train, monkeypatch):
    monkeypatch.setattr(curve, "REDRAW_S", 0)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    done = train(*TINY)
    assert (done.status, len(metrics())) == (0, 2)
    assert done.err.startswith("Warning: The loss curve was not drawn: ")
    assert Path("run/loss.png").read_bytes().startswith(PNG)


def scalars(tag):
    """A record is its length, a checksum, an event and another checksum."""
    from tensorboardX.proto.event_pb2 import Event

    (path,) = Path("run/tensorboard").iterdir()
    raw, found = path.read_bytes(), []
    while raw:
        (size,) = struct.unpack_from("<Q", raw)
        event, raw = Event.FromString(raw[12 : 12 + size]), raw[16 + size :]
        found += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return found


@pytest.mark.parametrize("at_first", ["--tensorboard", "--no-tensorboard"])
def test_tensorboard_has_each_step_once_after_a_resume(train, monkeypatch, at_first):
    pytest.importorskip("tensorboardX")
    monkeypatch.setattr(curve, "draw", lambda folder: None)
    flags, take = (*TINY, "--steps", 5, "--save-every", 2), Loop._take
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Loop, "_take", lambda t, n, *a: take(t, n, *a) if n < 4 else 1 / 0)
        train(*flags, at_first)
    assert train(*flags, "--resume", "--tensorboard").status == 0
    for tag, key in {"loss/training": "loss", "loss/held_out": "held_out_loss", "lr": "lr"}.items():
        expected = [(row["step"], pytest.approx(row[key])) for row in metrics() if key in row]
        assert scalars(tag) == expected
    assert [step for step, _ in scalars("grad_norm")] == [1, 2, 3, 4, 5]


def test_without_its_extra_tensorboard_is_refused_at_once(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    done = train("--tensorboard")
    assert (done.status, done.out) == (2, "")
    assert "install gradgate's extra tensorboard" in done.err
