from dataclasses import asdict, replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import gradgate
from gradgate import GradgateError
from gradgate.formats.huggingface import bitsandbytes
from gradgate.models import read_source
from gradgate.oracle.ops.nf4 import dequantize, quantize
from gradgate.oracle.spec.nf4 import NF4_VALUES
from tests.gradgate_.bitsandbytes_files import MATRICES, SETTINGS, WEIGHTS, parts, write_in_4_bits
from tests.gradgate_.models import QWEN3, edit_json, edit_tensors

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize("storage", [np.uint8, bfloat16, np.float32])
@pytest.mark.parametrize("kind", ["nf4", "nf4-double"])
def test_a_quantised_file_is_the_model_quantised_at_load(tmp_path, qwen3, kind, storage):
    folder = write_in_4_bits(tmp_path / "4bit", shards=3, double=kind != "nf4", storage=storage)
    source = read_source(folder)
    assert source.config == replace(QWEN3, quantize=kind)
    np.testing.assert_equal(
        asdict(source.weights[UP]), asdict(quantize(WEIGHTS[UP], kind != "nf4"))
    )
    stored, at_load = (gradgate.load(f, quantize=kind, backend="cpu") for f in (folder, qwen3))
    np.testing.assert_equal(stored.weights(), at_load.weights())
    assert not np.array_equal(stored.weights()[UP], WEIGHTS[UP])


def test_modules_that_were_skipped_stay_dense(tmp_path):
    folder = write_in_4_bits(tmp_path, [name for name in MATRICES if name != UP])
    assert read_source(folder).config.unquantized == ("model.layers.0.mlp.up_proj",)
    np.testing.assert_equal(gradgate.load(folder, backend="cpu").weights()[UP], WEIGHTS[UP])


@pytest.mark.parametrize("double", [False, True])
def test_a_quantised_head_is_decoded(tmp_path, monkeypatch, double):
    monkeypatch.setattr(bitsandbytes, "_SLICE", 5 * 64)
    source = read_source(write_in_4_bits(tmp_path, [*MATRICES, "lm_head.weight"], double=double))
    expected = dequantize(quantize(WEIGHTS["lm_head.weight"], double))
    np.testing.assert_equal(source.weights["lm_head.weight"], expected)


def test_the_files_own_quantisation_stands(tmp_path):
    with pytest.warns(UserWarning, match="already nf4-double"):
        source = read_source(write_in_4_bits(tmp_path, double=True), quantize="nf4")
    assert source.config.quantize == "nf4-double"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (parts(UP, quant_type="fp4"), 'quant_type to "fp4"'),
        (parts(UP, blocksize=128), "blocksize to 128"),
        (parts(UP, double=True, nested_blocksize=64), "nested_blocksize to 64"),
        (parts(UP, shape=[32, 48]), r"has shape \(32, 48\)"),
        (parts(UP, shape="big"), "not a matrix's"),
        (parts(UP, double=True), "double quantisation for only some"),
        ({f"{UP}.absmax": ...}, f"{UP}.absmax is missing"),
        ({f"{UP}.absmax": np.ones(23, np.float32)}, "needs 96 bytes of F32"),
        ({f"{UP}.quant_map": -NF4_VALUES}, "not NF4's table"),
        ({f"{UP}.quant_state.bitsandbytes__nf4": np.ones(3, np.uint8)}, "not valid JSON"),
        ({f"{UP}.quant_state.bitsandbytes__nf4": ...}, f"{UP} in .* is stored as U8"),
    ],
)
def test_another_layout_is_refused_by_name(tmp_path, changes, cause):
    edit_tensors(write_in_4_bits(tmp_path) / "model.safetensors", changes)
    with pytest.raises(GradgateError, match=cause):
        read_source(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, 'quant_method to "gptq"'),
        (SETTINGS | {"load_in_8bit": True}, "load_in_8bit to true"),
        (SETTINGS | {"bnb_4bit_quant_type": "fp4"}, 'bnb_4bit_quant_type to "fp4"'),
        (SETTINGS, "no 4-bit tensor; remove that key"),
    ],
)
def test_another_method_is_refused_by_name(qwen3, settings, cause):
    edit_json(qwen3 / "config.json", quantization_config=settings)
    with pytest.raises(GradgateError, match=cause):
        read_source(qwen3)
