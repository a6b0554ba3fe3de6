"""Each family with windows, gates or towers trains and resumes in two ranks as in one process."""

import shutil
from pathlib import Path

import pytest

from tests.gradgate_.chats import write_rows
from tests.gradgate_.hub_folders import TEXT, write_hub_model
from tests.ranks.jobs import train, worst_difference

pytestmark = pytest.mark.slow

FLAGS = "--backend cpu --precision strict --data chats.jsonl --no-pack --steps 2 --save-every 1"


def test_two_ranks_match_one_process(cli):
    write_rows(Path("chats.jsonl"), *({"question": f"{n}", "answer": "a" * n} for n in range(1, 5)))
    runs = {name: f"{FLAGS} --model {write_hub_model(Path(name), name)}" for name in TEXT}
    for name, flags in runs.items():
        assert cli("train", *flags.split(), "--batch-size", 2, "--out", f"{name}-1").status == 0
        shutil.copytree(f"{name}-1", f"{name}-1-2")
        Path(f"{name}-1-2/step-000002.h5").unlink()
    fresh = (f"{flags} --batch-size 1 --out {name}-2" for name, flags in runs.items())
    train(2, *fresh, *(f"--resume --out {name}-1-2" for name in runs))
    for name in runs:
        for other in (f"{name}-2", f"{name}-1-2"):
            assert worst_difference(other, f"{name}-1") < 1e-9, other
