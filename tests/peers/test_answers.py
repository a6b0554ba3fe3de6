"""What the baseline's process says where it cannot run."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec


def test_without_pytorch_or_a_gpu_the_answer_is_one_line_with_the_cause(pytestconfig):
    spec = {"kind": "wkv", "B": 1, "T": 16, "H": 1, "steps": 1}
    output = subprocess.check_output(
        [sys.executable, "-m", "parity.peers.pytorch", json.dumps(spec)],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    (line,) = output.splitlines()
    cause = "finds no GPU." if find_spec("torch") else "install the `peers` extra."
    assert json.loads(line)["error"].endswith(cause)
