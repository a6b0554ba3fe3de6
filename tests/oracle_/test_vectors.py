"""The oracle against results from the models' own code. `pytest -s` shows how close it comes."""

import json

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
import numpy as np
import pytest
from safetensors.numpy import load_file

from gradgate.models import read_source
from gradgate.oracle.blocks import attention
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.model import model_logits
from gradgate.oracle.ops.attention import attention_backward, attention_forward
from gradgate.oracle.ops.moba import block_scores, moba_mask, select_blocks
from gradgate.oracle.ops.nf4 import dequantize, quantize, unnest
from gradgate.oracle.ops.wkv import wkv_backward, wkv_forward
from gradgate.oracle.optimizers.adamw import adamw_update
from gradgate.oracle.optimizers.clipping import clip_factor, global_norm
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.nf4 import NESTED_VALUES, NF4_VALUES, NestedScales, Nf4
from gradgate.oracle.spec.optimizers import AdamW
from tests.oracle_.samples import error, packed


def read_case(folder, file="expected.safetensors"):
    """-> the description, and the tensors with every float as float64."""
    tensors = load_file(folder / file)
    floats = {name: x.astype(np.float64) for name, x in tensors.items() if x.dtype.kind == "f"}
    return json.loads((folder / "case.json").read_text()), tensors | floats


def read_model(folder):
    """-> config, float64 weights, batch."""
    case, tensors = read_case(folder)
    chunk, top_k = (case["config"].get(name) for name in ("moba_chunk_size", "top_k"))
    source = read_source(folder / case["model"], chunk=chunk, top_k=top_k)
    weights = {name: w.astype(np.float64) for name, w in source.weights.items()}
    batch = Batch.of(source.config.vocab_size, tensors["input_ids"], tensors["targets"])
    return source.config, weights, batch


def assert_within_tolerance(actual, expected, case):
    errors = {name: error(actual[name], expected[name]) for name in actual}
    worst = max(errors, key=errors.get)
    print(f"worst of {len(errors)} tensors: {worst}, {errors[worst]:.1e}")
    assert {name: e for name, e in errors.items() if not e < case["tolerance"]} == {}


def assert_model_matches(engine, batch, folder):
    case, expected = read_case(folder)
    loss, grads = engine.loss_and_grads(batch)
    actual = {f"grad.{parameter}": grad for parameter, grad in grads.items()}
    assert actual.keys() == {key for key in expected if key.startswith("grad.")}
    assert_within_tolerance(actual | {"loss": loss, "logits": engine.logits(batch)}, expected, case)


def visible_blocks(selected, chunk, blocks):
    """(B,T,H,top_k) block numbers -> (B,H,T,blocks) flags, the own block's included."""
    own = np.arange(selected.shape[1])[:, None] // chunk == np.arange(blocks)
    return (selected[..., None] == np.arange(blocks)).any(axis=-2).swapaxes(1, 2) | own


@pytest.mark.parametrize("name", ["rwkv7", "rwkvx-dense", "rwkvx-sparse"])
def test_rwkv(vectors, name):
    config, weights, batch = read_model(vectors / name)
    assert_model_matches(OracleEngine(config, weights, "strict"), batch, vectors / name)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen3-lora", "qwen3-qlora"])
def test_transformer(vectors, name):
    folder = vectors / name
    case, tensors = read_case(folder)
    source = read_source(
        folder / case["model"],
        adapter=case["adapter"] and folder / case["adapter"],
        quantize=case["quantisation"] and case["quantisation"]["type"],
    )
    batch = Batch.of(source.config.vocab_size, tensors["input_ids"], tensors["targets"])
    assert_model_matches(OracleEngine(source.config, source.weights, "strict"), batch, folder)


def test_l2wrap(vectors):
    case, expected = read_case(vectors / "rwkv7", "expected-l2wrap.safetensors")
    config, weights, batch = read_model(vectors / "rwkv7")
    loss, grads = OracleEngine(config, weights, "strict").loss_and_grads(batch, l2wrap=True)
    actual = {name: grads[name.removeprefix("grad.")] for name in expected}
    assert_within_tolerance(actual | {"loss": loss}, expected | {"loss": case["loss"]}, case)


def test_block_order_and_selection_of_the_sparse_model(vectors, monkeypatch):
    case, expected = read_case(vectors / "rwkvx-sparse")
    config, weights, batch = read_model(vectors / "rwkvx-sparse")
    assert [block.prefix.rstrip(".") for block in config.blocks] == case["block_order"]
    chosen, select = [], attention.select_blocks
    monkeypatch.setattr(
        attention, "select_blocks", lambda *x: chosen.append(select(*x)) or chosen[0]
    )
    model_logits(batch, weights, config)
    (selected,) = chosen
    visible = visible_blocks(selected, config.chunk, case["config"]["n_blocks"])
    assert np.array_equal(visible, expected["selected.moba.0"])


def test_wkv7(vectors):
    case, expected = read_case(vectors / "wkv7")
    inputs = [expected[name] for name in "rwkvab"]
    positions = packed([case["config"]["T"]]).repeat(case["config"]["B"], axis=0)
    y, states = wkv_forward(*inputs, expected["state0"], positions)
    grads = wkv_backward(expected["dout"], expected["dstate"], states, *inputs, positions)
    actual = dict(zip(["dr", "dw", "dk", "dv", "da", "db", "dstate0"], grads, strict=True))
    assert_within_tolerance(actual | {"out": y, "state": states[-1]}, expected, case)


def test_moba(vectors):
    case, expected = read_case(vectors / "moba")
    sizes, (q, k, v) = case["config"], (expected[name] for name in "qkv")
    positions, chunk = packed([sizes["T"]]).repeat(sizes["B"], axis=0), sizes["moba_chunk_size"]
    selected = select_blocks(block_scores(q, k, positions, chunk), sizes["top_k"])
    assert np.array_equal(visible_blocks(selected, chunk, sizes["n_blocks"]), expected["selected"])
    y, p = attention_forward(q, k, v, moba_mask(selected, positions, chunk))
    dq, dk, dv = attention_backward(expected["dout"], p, q, k, v)
    assert_within_tolerance({"out": y, "dq": dq, "dk": dk, "dv": dv}, expected, case)


@pytest.fixture
def nf4(vectors):
    return load_file(vectors / "nf4" / "expected.safetensors")


def test_nf4_is_exact(nf4):
    stored = quantize(nf4["weight"])
    assert np.array_equal(NF4_VALUES, nf4["code"])
    assert np.array_equal(stored.packed, nf4["packed"].ravel())
    assert np.array_equal(stored.scales, nf4["absmax"])
    assert np.array_equal(dequantize(stored), nf4["dequantised"])


def test_nested_scales_decode_exactly(nf4):
    assert np.array_equal(NESTED_VALUES, nf4["nested.code"])
    offset = float(nf4["nested.offset"])
    nested = NestedScales(nf4["nested.absmax_codes"], nf4["nested.absmax2"], offset, NESTED_VALUES)
    assert np.array_equal(unnest(nested), nf4["nested.absmax"])
    stored = Nf4(nf4["weight"].shape, nf4["packed"].ravel(), nested)
    assert np.array_equal(dequantize(stored), nf4["nested.dequantised"])


def test_nested_scales_differ_only_where_the_peer_misses_the_nearest_code(vectors, nf4):
    case, expected = read_case(vectors / "nf4")
    stored = quantize(nf4["weight"], double=True)
    assert np.array_equal(stored.packed, nf4["packed"].ravel())
    distances = np.abs(stored.scales.codes.astype(int) - nf4["nested.absmax_codes"])
    assert (distances.max(), distances.sum()) == (1, case["nested_codes_not_nearest"])
    # The peer takes the mean in float32, so its last bit depends on the order of the sum.
    actual = {"nested.offset": stored.scales.offset, "nested.absmax2": stored.scales.absmax}
    assert_within_tolerance(actual, expected, case)


def test_adamw(vectors):
    case, history = read_case(vectors / "adamw")
    state = {name: (history[f"init.{name}"], 0, 0) for name in case["tensors"]}
    actual, expected = {}, {}
    for step, lr in enumerate(case["lr"]):
        grads = {name: history[f"grad.{name}"][step] for name in state}
        norm = global_norm(grads.values())
        clip = clip_factor(norm, case["max_grad_norm"])
        assert (clip < 1) == case["clipped"][step]
        results = {"grad_norm": norm}
        for name, (weight, m, v) in state.items():
            adamw = AdamW(lr, *case["betas"], case["eps"], case["weight_decay"][name])
            state[name] = adamw_update(weight, grads[name] * clip, (m, v), step + 1, adamw)
            results |= zip([f"param.{name}", f"m.{name}", f"v.{name}"], state[name], strict=True)
        actual |= {f"{name}[{step}]": value for name, value in results.items()}
        expected |= {f"{name}[{step}]": history[name][step] for name in results}
    assert_within_tolerance(actual, expected, case)
