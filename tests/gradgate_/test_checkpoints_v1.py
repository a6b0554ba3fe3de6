"""Two runs of format version 1, stopped after 3 of 6 steps. Every later version must take them.

The numbers are those of the version that wrote the files, from the same runs left unbroken.
"""

import shutil
from pathlib import Path

import pytest

import gradgate
from tests.gradgate_.runs import metrics

# Three logits after "the cat" at steps 3 and 6, and the losses of steps 4 to 6.
KNOWN = {
    "whole": (
        [-0.006248, 0.168535, -0.199809],
        [0.071445, 0.171863, -0.222523],
        [5.413594, 5.345943, 5.313913],
    ),
    "lora": (
        [-0.009064, 0.030513, -0.100838],
        [0.019680, 0.000025, -0.099057],
        [5.378877, 5.483182, 5.385017],
    ),
}


def logits(run):
    return gradgate.load(run, backend="cpu").logits([list(b"the cat")])[0, -1, list(b" at")]


@pytest.mark.parametrize("run", KNOWN)
def test_it_loads_and_resumes(cli, run):
    # The adapter's checkpoint names its base as "base", which is found from here.
    shutil.copytree(Path(__file__).with_name("checkpoints-v1"), ".", dirs_exist_ok=True)
    stopped, finished, losses = (pytest.approx(known, abs=1e-5) for known in KNOWN[run])
    assert logits(run) == stopped
    done = cli("train", "--resume", "--out", run)
    assert (done.status, done.err) == (0, "")
    assert logits(run) == finished
    assert [row["loss"] for row in metrics(run)[3:]] == losses
