"""Models that were published in FP8. tests/crosscheck compares one with transformers."""

import json

import numpy as np
import pytest

from gradgate import GradgateError, load, train
from gradgate.models import read_source
from gradgate.oracle.spec.fp8 import E4M3
from tests.gradgate_.fp8_files import BLOCKS, UP, WIDE, write_in_fp8
from tests.gradgate_.models import edit_json

COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
GROUPS = {"config_groups": {"group_0": {"weights": {"block_structure": [64, 32]}}}}


@pytest.mark.parametrize(
    ("block", "suffix", "settings"),
    [
        ((128, 128), "_scale_inv", BLOCKS),
        (None, "_scale_inv", BLOCKS),
        (None, "_scale_inv", {"quant_method": "fp8", "weight_block_size": None}),
        ((1, 999), "_scale", {"quant_method": "fbgemm_fp8"}),
        ((1, 999), "_scale", COMPRESSED),
        ((64, 32), "_scale", COMPRESSED | GROUPS),
        (None, "_scale", {"quant_method": "modelopt", "quant_algo": "FP8"}),
    ],
)
def test_each_layout_of_scales_is_decoded_exactly(tmp_path, block, suffix, settings):
    names = "mlp.up_proj.input_scale", "self_attn.q_scale", "self_attn.k_proj.output_scale"
    serving = {f"model.layers.0.{name}": np.ones((), np.float32) for name in names}
    expected = write_in_fp8(tmp_path, block, suffix, settings, serving)
    weights = read_source(tmp_path).weights
    assert weights.keys() == expected.keys()
    for name, wanted in expected.items():
        np.testing.assert_array_equal(weights[name], wanted)


def test_published_tiles_keep_their_codes_in_fp8(tmp_path):
    expected = write_in_fp8(tmp_path)
    held = load(tmp_path, backend="emulated", precision="fp8").weights()
    for linear in WIDE.linears:
        np.testing.assert_allclose(held[linear.weight], expected[linear.weight], rtol=2**-8)
    frozen = load(tmp_path, backend="emulated", precision="fp8", adapter=_adapter(tmp_path))
    for linear in WIDE.linears:
        got = frozen.weights()[linear.weight]
        np.testing.assert_allclose(got, expected[linear.weight], rtol=3e-7)


def _adapter(folder):
    rows = [{"prompt": "a", "completion": "b"}]
    options = {"lora_rank": 8, "steps": 1, "backend": "cpu", "out": folder / "run"}
    train(model=folder, data=rows, **options)
    return folder / "run"


def test_an_export_is_dense(cli, tmp_path):
    expected = write_in_fp8(tmp_path / "fp8")
    load(tmp_path / "fp8", backend="cpu").export(tmp_path / "dense", "hf", dtype="float32")
    assert "quantization_config" not in json.loads((tmp_path / "dense/config.json").read_text())
    np.testing.assert_array_equal(read_source(tmp_path / "dense").weights[UP], expected[UP])
    assert cli("plan", "--model", tmp_path / "fp8", "--card", "H100").status == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{UP}_scale_inv": ...}, f"{UP} in .* must be a matrix with either"),
        ({f"{UP}_scale": np.ones(1, np.float32)}, "either"),
        ({f"{UP}_scale_inv": np.ones((5, 1), np.float32)}, r"has shape \(5, 1\), which is no"),
        ({f"{UP}_scale_inv": np.ones((1, 1), np.float32)}, r"has shape \(1, 1\), which is no"),
        ({f"{UP}_scale_inv": -np.ones((2, 2), np.float32)}, "has a negative scale"),
        ({f"{UP}_scale_inv": np.ones((2, 2), np.uint8)}, "stored as U8"),
        ({f"{UP}_scale_inv": np.full((2, 2), 1e38, np.float32)}, "NaN or infinity"),
        ({UP: np.full((256, 136), np.nan).astype(E4M3)}, f"{UP} in .* holds NaN"),
        ({f"{UP}_zero_point": np.ones(1, np.float32)}, "zero_point, which its config has no"),
    ],
)
def test_a_damaged_matrix_is_refused_by_name(tmp_path, changes, cause):
    write_in_fp8(tmp_path, changes=changes)
    with pytest.raises(GradgateError, match=cause):
        read_source(tmp_path).weights[UP]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (COMPRESSED | {"format": "pack-quantized"}, 'format to "pack-quantized"'),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, "does not rotate"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 'quant_algo to "NVFP4"'),
        (BLOCKS | {"weight_block_size": [0, 0]}, "weight_block_size.*two whole numbers"),
        (BLOCKS | {"weight_block_size": ["a", None]}, "weight_block_size.*two whole numbers"),
        (BLOCKS | {"weight_block_size": [64, 64]}, "no grid of scales"),
        (None, "is stored as F8_E4M3.*under a quantization_config"),
    ],
)
def test_another_method_is_refused_by_name(tmp_path, settings, cause):
    write_in_fp8(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(GradgateError, match=cause):
        read_source(tmp_path)
