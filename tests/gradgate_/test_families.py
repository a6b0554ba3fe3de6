"""Every family trains, resumes, generates and exports, and nothing else asks which one it has."""

import ast
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gradgate
from gradgate import GradgateError
from gradgate.gpu.engine import KernelEngine
from gradgate.models import read_source
from gradgate.models.initialization import initial_weights
from gradgate.oracle.spec.families import FAMILIES, TRANSFORMERS, read_config
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Attention
from gradgate.parity.gate.cases import CASES
from tests.gradgate_.chats import write_rows
from tests.gradgate_.hub_folders import TEXT, WINDOW, write_hub_model
from tests.gradgate_.models import NEWER_FAMILIES, config_json, random_weights, write_model

SMOLLM3, GRANITE, MISTRAL = NEWER_FAMILIES
each_family = pytest.mark.parametrize("name", ["smollm3", "granite", *TEXT])
ROWS = [{"question": f"{n} + 1?", "answer": f"{n + 1}"} for n in range(4)]
ROOT = Path(__file__).parents[2]


def read(config, **changes):
    values = {k: v for k, v in (config_json(config) | changes).items() if v is not ...}
    return read_config(Fields.parse(json.dumps(values), "config.json"))


def write_family(name):
    if name in TEXT:
        return write_hub_model(Path("base"), name)
    return write_model(Path("base"), next(x for x in NEWER_FAMILIES if x.family == name))


@pytest.mark.parametrize(
    "tuning",
    [{"pack": True, "seq_len": 64}, {"lora_rank": 2, "quantize": "nf4"}],
    ids=["whole-packed", "qlora"],
)
@each_family
def test_it_trains_resumes_generates_and_exports(cli, name, tuning):
    base = write_family(name)
    options = {"model": base, "data": ROWS, "steps": 6, "lr": 1e-2, "backend": "cpu", **tuning}
    with gradgate.Trainer(gradgate.TrainConfig(**options, batch_size=4, out="run")) as trainer:
        next(trainer)
    run = gradgate.train(out="run", resume=True)
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"]

    ids = list(b"12 + 1")
    (reply,) = run.model.generate([ids], tokens=4, temperature=0)
    logits = run.model.logits([ids + reply.ids])
    assert logits[0, len(ids) - 1 : -1, :259].argmax(axis=-1).tolist() == reply.ids
    merged = gradgate.load(run.model.export("merged"), backend="cpu")
    np.testing.assert_allclose(merged.logits([ids + reply.ids]), logits, atol=1e-4)


@each_family
def test_the_kernels_generate_what_the_oracle_does(cli, name, runtime):
    """The prompt is shorter than the convolution, and the reply crosses the window's edge."""
    base = write_family(name)
    ours, oracles = (
        gradgate.load(base, backend=backend, precision="strict").generate([[5, 9]], WINDOW + 1, 0)[
            0
        ]
        for backend in (runtime.name, "cpu")
    )
    assert ours.ids == oracles.ids
    np.testing.assert_allclose(ours.logprobs, oracles.logprobs, atol=1e-4)


@pytest.mark.parametrize("name", TEXT)
def test_a_cache_gives_the_log_probabilities_of_one_pass(cli, name):
    model = gradgate.load(write_family(name), backend="cpu", precision="strict")
    prompts = [list(range(65, 65 + n)) for n in (1, 3, WINDOW - 1, WINDOW, WINDOW + 1, 37)]
    for prompt, reply in zip(prompts, model.generate(prompts, 8, 0), strict=True):
        logits = model.logits([prompt + reply.ids])[0, len(prompt) - 1 : -1]
        assert logits[:, :259].argmax(axis=-1).tolist() == reply.ids
        chosen = logits[np.arange(len(logits)), reply.ids]
        expected = chosen - np.logaddexp.reduce(logits, axis=-1)
        np.testing.assert_allclose(reply.logprobs, expected, atol=1e-9)


@pytest.mark.parametrize("name", TEXT)
def test_packing_changes_no_loss_and_a_plan_needs_only_the_config(cli, name):
    base = write_family(name)
    options = {"model": base, "data": ROWS, "steps": 1, "backend": "cpu", "precision": "strict"}
    packed = gradgate.train(**options, lora_rank=2, pack=True, seq_len=128, batch_size=1)
    apart = gradgate.train(**options, lora_rank=2, pack=False, batch_size=4)
    for key in ("loss", "grad_norm"):
        assert packed.metrics[0][key] == pytest.approx(apart.metrics[0][key], rel=1e-9)
    loss = gradgate.load(base, backend="cpu", precision="strict").evaluate(ROWS)["loss"]
    assert loss == pytest.approx(apart.metrics[0]["loss"], rel=1e-9)

    (bare := Path("bare").resolve()).mkdir()
    shutil.copy(base / "config.json", bare)
    flags = ("plan", "--card", "H100", "--quantize", "nf4", "--seq-len", 64, "--json", "--model")
    cli("--version")  # which takes what the runs have printed
    assert json.loads(cli(*flags, bare).out) == json.loads(cli(*flags, base.resolve()).out)


@pytest.mark.parametrize(
    ("name", "typed", "targets"),
    [
        ("phi3", "gate_up_proj,qkv", ("qkv", "gate_up")),
        ("qwen3_5", "out_proj,in_proj_z,q_proj", ("q", "z", "out")),
        ("gemma4", "per_layer_projection,layer_inputs", ("layer_inputs", "layer_down")),
        ("gemma4_unified", "all-linear", ("q", "k", "v", "o", "gate", "up", "down")),
    ],
)
def test_lora_takes_the_targets_that_the_model_has_by_either_name(cli, name, typed, targets):
    gradgate.train(
        model=write_family(name), data=ROWS, steps=1, backend="cpu", lora_targets=typed, out="run"
    )
    assert read_source("run/adapter").config.lora.targets == targets


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_5"])
def test_new_norms_multiply_by_one(cli, name):
    config = read_source(write_family(name)).config
    for tensor, weight in initial_weights(config, 0).items():
        if weight.ndim == 1 and tensor.endswith(("weight", "layer_scalar")):
            offset = 0 if "linear_attn" in tensor else config.norm_offset
            assert set(offset + weight) == {1}, tensor


@pytest.mark.parametrize(
    ("changes", "rotated"),
    [
        ({}, [1, 1, 1, 0, 1]),
        ({"no_rope_layer_interval": 2}, [1, 0, 1, 0, 1]),
        ({"no_rope_layer_interval": 2, "no_rope_layers": [0, 1, 1, 1, 0]}, [0, 1, 1, 1, 0]),
        ({"no_rope_layers": [1] * 5}, [1] * 5),
    ],
)
def test_smollm3_leaves_rope_out_of_some_layers_and_so_does_its_gated_model(changes, rotated):
    config = read(SMOLLM3, num_hidden_layers=5, **changes)
    assert [bool(x.rope) for x in config.mixers(Attention)] == rotated
    assert {bool(x.rope) for x in config.shallow().miniature().mixers(Attention)} == set(rotated)


@pytest.mark.parametrize(
    ("config", "changes", "cause"),
    [
        (MISTRAL, {"sliding_window": 0}, "sliding_window must be"),
        (MISTRAL, {"layer_types": ["chunked_attention"] * 2}, "chunked_attention among its"),
        (SMOLLM3, {"use_sliding_window": True, "sliding_window": 8}, "sliding window"),
        (SMOLLM3, {"no_rope_layers": [1, 0]}, "an entry for each of 4 layers"),
        (SMOLLM3, {"no_rope_layers": "all"}, "a list of 0s and 1s"),
        (SMOLLM3, {"no_rope_layer_interval": 0}, "no_rope_layer_interval must be"),
        (GRANITE, {"logits_scaling": 0}, "logits_scaling must be a finite number above 0"),
        (GRANITE, {"attention_bias": True}, "attention biases"),
        (GRANITE, {"model_type": "granitemoe"}, "experts"),
    ],
)
def test_what_a_family_cannot_compute_is_refused_by_name(config, changes, cause):
    with pytest.raises(GradgateError, match=f"config.json.*{cause}"):
        read(config, **changes)


def test_gguf_refuses_other_layers_without_rope_than_llama_cpps():
    with pytest.raises(GradgateError, match="every 4th layer; export as hf"):
        replace(SMOLLM3, interval=2).gguf_keys()


def test_the_gate_has_a_case_for_every_family():
    assert TRANSFORMERS.keys() <= CASES.keys()


def test_nothing_outside_the_families_asks_which_one_it_has():
    classes = {base.__name__ for kind in FAMILIES.values() for base in kind.__mro__[:-3]}
    asking = []
    for path in (
        x for top in ("gradgate", "gpu", "oracle", "parity") for x in (ROOT / top).rglob("*.py")
    ):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in (
                "isinstance",
                "issubclass",
            ):
                names = {x.id for x in ast.walk(node.args[1]) if isinstance(x, ast.Name)}
            elif isinstance(node, ast.Compare):
                names = {
                    x.attr for x in (node.left, *node.comparators) if isinstance(x, ast.Attribute)
                }
            else:
                continue
            if names & {*classes, "family"}:
                asking.append(path)
    assert "RwkvConfig" in classes
    peers = ROOT / "parity" / "peers"  # which choose other tools' classes for a benchmark
    assert {path.parent.name for path in asking if peers not in path.parents} == {"families"}


@pytest.mark.parametrize(("biased", "cause"), [("o", "no bias to .*o_proj"), ("k", "all of q, k")])
def test_the_kernels_refuse_a_bias_that_they_would_leave_out(emulator, biased, cause):
    class Biased(type(MISTRAL)):
        def attention(self, index):
            llamas = super().attention(index)
            q, k, v, o = (replace(x, bias=x.target == biased) for x in llamas.linears)
            return replace(llamas, inputs=(q, k, v), o=o)

    config = Biased.from_dict(MISTRAL.as_dict())
    with pytest.raises(GradgateError, match=cause):
        KernelEngine(emulator, config, random_weights(config), "strict")


def test_a_plan_for_absurdly_many_layers_is_refused(cli):
    Path("deep").mkdir()
    Path("deep/config.json").write_text(json.dumps(config_json(replace(MISTRAL, layers=2**31 - 1))))
    done = cli("plan", "--model", "deep", "--card", "H100")
    assert (done.status, "4,096 layers at most" in done.err) == (2, True)


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_recomputing_changes_no_bit_of_a_run(cli, emulator, name):
    data = write_rows(Path("rows.jsonl"), {"text": "one, two"})
    flags = "--model", write_family(name), "--data", data, "--backend", "emulated"
    assert cli("train", *flags, "--out", "kept").status == 0
    done = cli("train", *flags, "--out", "again", "--recompute")
    layers = read_source("base").config.layers
    assert f"{layers} of {layers} layers recomputed" in done.out
    kept, again = (Path(run, "step-000001.h5").read_bytes() for run in ("kept", "again"))
    assert again == kept
