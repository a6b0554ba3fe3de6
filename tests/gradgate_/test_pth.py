import pickle
import re
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from gradgate import GradgateError
from gradgate.formats.rwkv.pth import read_pth
from gradgate.models import read_source
from tests.gradgate_.models import RWKV7, RWKVX, random_weights
from tests.gradgate_.torch_files import call, view, write_entries, write_pth

FLAT = np.arange(12, dtype=np.float32)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
def test_views_of_one_storage_become_separate_float32_arrays(tmp_path, dtype):
    flat = FLAT.astype(dtype)
    entries = {
        "transposed": view("0", flat, 2, (3, 2), (1, 3)),
        "parameter": call("torch._utils", "_rebuild_parameter", view("0", flat, 1, (3,), (5,))),
    }
    tensors = read_pth(write_entries(tmp_path / "a.pth", entries, {"0": flat})).weights
    assert tensors["transposed"].tolist() == [[2, 5], [3, 6], [4, 7]]
    assert tensors["parameter"].tolist() == [1, 6, 11]
    assert all(t.dtype == np.float32 and t.flags.owndata for t in tensors.values())


@pytest.mark.parametrize(
    "layout",
    [(1, (12,), (1,)), (0, (3, 4), (5, 1)), (-1, (2,), (1,)), (3, (2,), (-1,)), (0, (99,), (0,))],
)
def test_a_view_must_fit_its_storage(tmp_path, layout):
    path = write_entries(tmp_path / "a.pth", {"x": view("0", FLAT, *layout)}, {"0": FLAT})
    with pytest.raises(GradgateError, match="x does not fit in its storage"):
        read_pth(path)


def test_a_storage_must_be_as_long_as_it_claims(tmp_path):
    entries = {"x": view("0", FLAT, 0, (12,), (1,))}
    with pytest.raises(GradgateError, match="storage of x has the wrong size"):
        read_pth(write_entries(tmp_path / "a.pth", entries, {"0": FLAT[:6]}))


def test_nothing_in_the_file_is_run(tmp_path):
    folder = pickle.dumps(str(tmp_path / "made"), protocol=2)[2:-1]
    path = write_entries(tmp_path / "a.pth", {"x": call("os", "mkdir", folder)}, {})
    with pytest.raises(GradgateError, match=r"would run os\.mkdir"):
        read_pth(path)
    assert not (tmp_path / "made").exists()


def test_a_nested_dict_is_refused(tmp_path):
    path = write_entries(tmp_path / "a.pth", {"state_dict": b"}"}, {})
    with pytest.raises(GradgateError, match="'state_dict' does not name a tensor"):
        read_pth(path)


@pytest.mark.parametrize("config", [RWKV7, RWKVX, replace(RWKVX, width=128, attention_blocks=2)])
def test_every_size_comes_from_the_shapes(tmp_path, config):
    weights = random_weights(config)
    source = read_source(write_pth(tmp_path / "a.pth", weights))
    assert source.config == replace(config, chunk=2048, top_k=2 if config.attention_blocks else 0)
    np.testing.assert_equal(dict(source.weights), weights)


def test_a_file_without_any_crc_is_read_but_one_wrong_crc_is_damage(tmp_path):
    path = write_pth(tmp_path / "a.pth", weights := random_weights(RWKV7))
    crcs = [member.CRC.to_bytes(4, "little") for member in zipfile.ZipFile(path).infolist()]
    path.write_bytes(path.read_bytes().replace(crcs.pop(0), bytes(4)))
    with pytest.raises(GradgateError, match="truncated or damaged"):
        read_source(path)
    for crc in crcs:
        path.write_bytes(path.read_bytes().replace(crc, bytes(4)))
    np.testing.assert_equal(dict(read_source(path).weights), weights)


def test_deep_embed_is_refused_by_name(tmp_path):
    more = {f"blocks.0.ffn.{name}": FLAT for name in ("s0", "s1", "s_emb.weight")}
    with pytest.raises(GradgateError, match="holds RWKV with DeepEmbed"):
        read_source(write_pth(tmp_path / "a.pth", random_weights(RWKV7) | more))


def test_rwkv_blocks_that_never_run_are_kept_with_a_warning(tmp_path):
    weights = random_weights(replace(RWKVX, rwkv_blocks=3, attention_blocks=3))
    weights = {name: w for name, w in weights.items() if not name.startswith("moba.2.")}
    with pytest.warns(UserWarning, match="the last 1 will not run"):
        source = read_source(write_pth(tmp_path / "a.pth", weights))
    assert set(source.idle) == {name for name in weights if name.startswith("rwkv.blocks.2.")}


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("emb.weight", None, "not a whole RWKV-7 or RWKV-X: it lacks emb.weight"),
        ("blocks.1.att.k_a", None, "lacks the tensor blocks.1.att.k_a"),
        ("blocks.1.att.extra", FLAT, "holds blocks.1.att.extra, which is no part"),
        ("ln_out.bias", FLAT, "has shape (12,), but the model needs (64,)"),
        ("emb.weight", FLAT, "has shape (12,), not a matrix's"),
        ("ln_out.bias", np.full(64, np.inf, np.float16), "holds NaN or infinity"),
        ("ln_out.bias", np.arange(64), "stores ln_out.bias in a LongStorage"),
        ("blocks.0.att.r_k", np.ones((2, 32), np.float32), "head size 32; only 64"),
        ("blocks.0.att.time_maa_x", FLAT, "holds RWKV-6"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, name, tensor, cause):
    weights = {k: w for k, w in (random_weights(RWKV7) | {name: tensor}).items() if w is not None}
    with pytest.raises(GradgateError, match=re.escape(cause)):
        read_source(write_pth(tmp_path / "a.pth", weights))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda raw: b"", "is empty"),
        (lambda raw: raw[:-100], "truncated or damaged"),
        (lambda raw: raw[:50_000] + bytes(8) + raw[50_008:], "truncated or damaged"),
        (lambda raw: b"<html>404</html>", "neither a PyTorch .pth file nor"),
        (lambda raw: pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2), "PyTorch before 1.6"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_wrong_file_is_named(pth, spoil, cause):
    pth.write_bytes(spoil(pth.read_bytes()))
    with pytest.raises(GradgateError, match=cause):
        read_source(pth)


def test_another_zip_archive_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pth", "w") as archive:
        archive.writestr("notes.txt", "hello")
    with pytest.raises(GradgateError, match=r"not one that torch\.save wrote"):
        read_source(tmp_path / "a.pth")
