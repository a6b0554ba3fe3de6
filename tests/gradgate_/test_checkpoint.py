import json
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest

from gradgate import GradgateError
from gradgate.formats.native.checkpoint import (
    Checkpoint,
    read_checkpoint,
    read_trained,
    write_checkpoint,
)
from gradgate.models import read_source
from gradgate.oracle.spec.optimizers import OptimizerState
from tests.gradgate_.models import RWKVX, random_weights
from tests.gradgate_.runs import in_memory

CONFIG = replace(RWKVX, chunk=8, top_k=3)
WEIGHTS = random_weights(CONFIG)
SAVED = Checkpoint(CONFIG, WEIGHTS, '{"é": 1}', 7, {"seq_len": 24})
MOMENTS = OptimizerState(6, {"m": {"a": np.array([1.5])}, "v": {"a": np.array([2.5])}})
BIAS = "weights/rwkv.ln_out.bias"


@pytest.fixture
def path(tmp_path):
    write_checkpoint(tmp_path / "step-000007.h5", SAVED, MOMENTS)
    return tmp_path / "step-000007.h5"


def test_everything_comes_back(path):
    np.testing.assert_equal(vars(read_checkpoint(path)), vars(SAVED))
    np.testing.assert_equal(in_memory(read_trained(path)[1]), vars(MOMENTS))
    assert list(path.parent.iterdir()) == [path]


def test_a_file_with_only_what_the_first_release_wrote_opens(tmp_path):
    sizes = {"vocab_size": 256, "width": 64, "ffn_width": 48, "chunk": 8, "top_k": 3}
    sizes |= {"rwkv_blocks": 2, "attention_blocks": 1}
    sizes["low_rank"] = {"w": 8, "a": 12, "v": 16, "g": 20}
    texts = {"format": "gradgate-checkpoint", "architecture": "rwkv", "config": json.dumps(sizes)}
    with h5py.File(tmp_path / "old.h5", "w", libver=("v110", "v110")) as file:
        file.attrs.update({name: np.bytes_(text) for name, text in texts.items()})
        file.attrs.update(format_version=1, step=7, settings=np.bytes_('{"seq_len": 24}'))
        file["tokenizer"] = np.frombuffer(SAVED.tokenizer.encode(), np.uint8)
        file.update({f"weights/{name}": tensor for name, tensor in WEIGHTS.items()})
    np.testing.assert_equal(vars(read_checkpoint(tmp_path / "old.h5")), vars(SAVED))


def test_attention_settings_are_stored_and_can_be_overridden(path):
    assert read_source(path).config == CONFIG
    assert read_source(path, top_k=0).config == replace(CONFIG, top_k=0)


def test_a_folder_means_its_highest_step(path):
    for step in (999_999, 1_000_000):
        saved = replace(SAVED, settings={"seq_len": step})
        write_checkpoint(path.with_name(f"step-{step}.h5"), saved, MOMENTS)
    path.with_name("step-2000000.h5.partial").touch()
    assert read_source(path.parent).seq_len == 1_000_000


def test_additions_of_a_later_writer_are_ignored(path):
    with h5py.File(path, "a") as file:
        file.attrs["note"] = 1
        file["data/position"] = [3]
    assert read_checkpoint(path).step == 7


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("format_version", 3, "format version 3, but this gradgate reads only up to 2"),
        ("format", "keras", "not a gradgate checkpoint"),
        ("architecture", "llama", "holds a 'llama' model"),
        ("config", "{", "damaged"),
    ],
)
def test_what_this_version_cannot_read_is_named(path, attribute, value, cause):
    with h5py.File(path, "a") as file:
        file.attrs[attribute] = value
    with pytest.raises(GradgateError, match=cause):
        read_source(path)


@pytest.mark.parametrize("kind", ["external link", "soft link", "external storage", "virtual"])
def test_a_checkpoint_cannot_refer_to_other_files(path, kind):
    other = str(path.with_name("other.h5"))
    with h5py.File(other, "w") as file:
        file["x"] = np.ones(64, np.float32)
    with h5py.File(path, "a") as file:
        del file[BIAS]
        if kind == "external link":
            file[BIAS] = h5py.ExternalLink(other, "x")
        elif kind == "soft link":
            file[BIAS] = h5py.SoftLink("/weights/rwkv.ln_out.weight")
        elif kind == "external storage":
            file.create_dataset(BIAS, (64,), np.float32, external=[(other, 0, 256)])
        else:
            layout = h5py.VirtualLayout((64,), np.float32)
            layout[:] = h5py.VirtualSource(other, "x", (64,))
            file.create_virtual_dataset(BIAS, layout)
    with pytest.raises(GradgateError, match=f"not self-contained: {BIAS}"):
        read_source(path)


def test_truncation_and_a_changed_weight_are_noticed(path):
    raw = path.read_bytes()
    flipped = bytearray(raw)
    flipped[raw.index(WEIGHTS["rwkv.ln_out.bias"].tobytes())] ^= 1
    for spoilt in (raw[: len(raw) // 2], flipped):
        path.write_bytes(spoilt)
        with pytest.raises(GradgateError, match="truncated or damaged"):
            read_source(path)


@pytest.mark.slow
def test_a_full_disk_is_one_sentence_and_leaves_no_partial_file(tmp_path, verse, pytestconfig):
    script = (
        "import resource, sys; from gradgate.cli import main;"
        "from gradgate.training import running;"
        "running.check_disk_space = lambda *_, **__: None;"  # the disk fills after that
        "resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)); sys.exit(main())"
    )
    out = tmp_path / "run"
    flags = ["--backend", "cpu", "--steps", "1", "--data", verse, "--out", out]
    command = [sys.executable, "-c", script, "train", *flags]
    done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert done.returncode == 2
    assert done.stderr == f"Error: Cannot write {out}/step-000001.h5: File too large.\n"
    assert not list(out.glob("step-*"))
