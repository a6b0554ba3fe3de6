"""The number of ranks has no say in a run's result."""

import shutil
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from gradgate.cli import main
from tests.gradgate_.chats import write_rows
from tests.gradgate_.models import VERSE, write_model
from tests.gradgate_.runs import metrics
from tests.ranks.jobs import train, worst_difference

pytestmark = pytest.mark.slow

BOUND = 1e-9
STRICT = "--backend cpu --precision strict --steps 10 --save-every 5"
# A step has four rows.
RUNS = {
    "rwkvx": f"{STRICT} --preset rwkvx-tiny --data verse.txt --seq-len 56 --held-out-tokens 300",
    # An epoch is 4, 4 and 1 rows, so that in its last step most ranks have nothing.
    "lora": f"{STRICT} --model qwen3 --data chats.jsonl --eval-data held.jsonl --no-pack "
    "--lora-rank 4 --lr 1e-2",
    "packed": f"{STRICT} --model qwen3 --data chats.jsonl --seq-len 64 --quantize nf4 --lr 1e-2 "
    "--pack",
    "muon": f"{STRICT} --preset llama-tiny --data verse.txt --seq-len 56 --held-out-tokens 300 "
    "--optimizer muon --sample-prompts To --sample-tokens 4",
}


def copy_until_step_5(run, to):
    shutil.copytree(run, to, symlinks=True)
    Path(to, "step-000010.h5").unlink()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Folders such as `lora-4` for four ranks, and `lora-4-2` for that run resumed by two."""
    with chdir(folder := tmp_path_factory.mktemp("ranks")), pytest.MonkeyPatch.context() as patch:
        patch.setattr("gradgate.training.saving.curve.draw", lambda folder: None)
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        Path("verse.txt").write_text("".join(f"{n} {VERSE[: n % 23]}\n" for n in range(150)))
        write_model(Path("qwen3"))
        rows = [{"question": f"{n}+{n}", "answer": "abc"[n % 3] * (1 + 4 * n)} for n in range(9)]
        write_rows(Path("chats.jsonl"), *rows)
        write_rows(Path("held.jsonl"), *(row | {"question": "?"} for row in rows))

        def fresh(ranks):
            return [f"{RUNS[n]} --batch-size {4 // ranks} --out {n}-{ranks}" for n in RUNS]

        # Started like the others, as the drawn weights depend on the threads that BLAS has.
        alone = [f"{flags} --gpus 1" for flags in fresh(1)]
        said = {1: train(1, *alone), 4: train(4, *fresh(4))}
        for name in RUNS:
            copy_until_step_5(f"{name}-4", f"{name}-4-2")
        for resumed in ("rwkvx-4-3", "rwkvx-4-1", "rwkvx-4-doubled"):
            copy_until_step_5("rwkvx-4", resumed)
        copy_until_step_5("rwkvx-1", "rwkvx-1-2")
        resuming = [f"--resume --out {run}-2" for run in (*(f"{n}-4" for n in RUNS), "rwkvx-1")]
        doubled = "--resume --out rwkvx-4-doubled --batch-size 2"
        said[2] = train(2, *fresh(2), *resuming, doubled)
        said[3] = train(3, "--resume --out rwkvx-4-3")
        assert main(["train", "--resume", "--out", "rwkvx-4-1"]) == 0
    return SimpleNamespace(folder=folder, said=said)


# One test, since each process of a parallel test run would make the runs again.
def test_ranks_match_one_process_and_resume_as_any_number(runs, cli, monkeypatch):
    monkeypatch.chdir(runs.folder)
    compared = [f"{name}-{ranks}" for name in RUNS for ranks in ("2", "4", "4-2")]
    compared += [f"rwkvx-{ranks}" for ranks in ("4-3", "4-1", "1-2", "4-doubled")]
    worst = {run: worst_difference(run, f"{run.split('-')[0]}-1") for run in compared}
    assert all(error < BOUND for error in worst.values()), worst

    steps = metrics("lora-4")
    assert len(steps) == 10
    assert len({step["tokens"] for step in steps}) > 6
    assert all(step["applied"] for step in steps)
    assert "held_out_loss" in steps[-1].keys() & metrics("rwkvx-4")[-1].keys()
    adapters = (load_file(f"lora-{n}/adapter/adapter_model.safetensors") for n in (1, "4-2"))
    for one, other in zip(*(x.values() for x in adapters), strict=True):
        np.testing.assert_allclose(other, one, rtol=1e-6)

    assert "Ranks" not in runs.said[1].stdout
    assert runs.said[4].stdout.count("\nData ") == len(RUNS)  # only one rank speaks
    assert runs.said[4].stdout.count("  sample 'To' -> ") == 2
    assert runs.said[4].stderr == ""
    assert "Ranks  4 on this machine, joined by MPI; each takes 1 x 1 rows" in runs.said[4].stdout
    assert "each takes 1 or 2 x 1 rows" in runs.said[3].stdout
    assert "was on cpu in 4 ranks and goes on on cpu in 3 ranks" in runs.said[3].stderr

    copy_until_step_5("rwkvx-4", "larger")
    refused = cli("train", "--resume", "--out", "larger", "--batch-size", 2)
    assert "This is not the run in larger: batch_size was 1 and is 2;" in refused.err

    # Resumed with other sizes and lost before its next save, it still resumes with no flags.
    copy_until_step_5("rwkvx-4-doubled", "lost")
    assert cli("train", "--resume", "--out", "lost").status == 0
    assert cli("train", "--config", "lora-4-2/run.toml", "--out", "again").status == 0
    assert worst_difference("lost", "rwkvx-1") < BOUND
    assert worst_difference("again", "lora-1") < BOUND
    print(worst)
