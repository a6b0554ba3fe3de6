"""Every family trains, resumes, generates and exports, and nothing else asks which one it has."""

import ast
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gradgate
from gradgate import GradgateError
from gradgate.gpu.engine import KernelEngine
from gradgate.oracle.spec.families import FAMILIES, TRANSFORMERS, read_config
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Attention
from gradgate.parity.gate.cases import CASES
from tests.gradgate_.models import NEWER_FAMILIES, config_json, random_weights, write_model

SMOLLM3, GRANITE, MISTRAL = NEWER_FAMILIES
ROWS = [{"question": f"{n} + 1?", "answer": f"{n + 1}"} for n in range(4)]
ROOT = Path(__file__).parents[2]


def read(config, **changes):
    values = {k: v for k, v in (config_json(config) | changes).items() if v is not ...}
    return read_config(Fields.parse(json.dumps(values), "config.json"))


@pytest.mark.parametrize(
    "tuning", [{}, {"lora_rank": 2, "quantize": "nf4"}], ids=["whole", "qlora"]
)
@pytest.mark.parametrize("config", NEWER_FAMILIES, ids=lambda config: config.family)
def test_it_trains_resumes_generates_and_exports(cli, config, tuning):
    base = write_model(Path("base"), config)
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


@pytest.mark.parametrize("config", NEWER_FAMILIES, ids=lambda config: config.family)
def test_the_kernels_generate_what_the_oracle_does(cli, config, runtime):
    base = write_model(Path("base"), config)
    ours, oracles = (
        gradgate.load(base, backend=backend, precision="strict").generate([[5, 9, 7]], 3, 0)[0]
        for backend in (runtime.name, "cpu")
    )
    assert ours.ids == oracles.ids
    np.testing.assert_allclose(ours.logprobs, oracles.logprobs, atol=1e-4)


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
        (MISTRAL, {"sliding_window": 4096}, "sets sliding_window to 4096"),
        (MISTRAL, {"sliding_window": 64, "use_sliding_window": False}, "sliding_window to 64"),
        (MISTRAL, {"sliding_window": ...}, "lacks sliding_window, which then is 4096"),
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
    assert {path.parent.name for path in asking} == {"families"}


@pytest.mark.parametrize(("biased", "cause"), [("o", "no bias to .*o_proj"), ("k", "all of q, k")])
def test_the_kernels_refuse_a_bias_that_they_would_leave_out(emulator, biased, cause):
    class Biased(type(MISTRAL)):
        def attention(self, index, llamas):
            return replace(llamas, **{biased: replace(getattr(llamas, biased), bias=True)})

    config = Biased.from_dict(MISTRAL.as_dict())
    with pytest.raises(GradgateError, match=cause):
        KernelEngine(emulator, config, random_weights(config), "strict")


def test_a_plan_for_absurdly_many_layers_is_refused(cli):
    Path("deep").mkdir()
    Path("deep/config.json").write_text(json.dumps(config_json(replace(MISTRAL, layers=2**31 - 1))))
    done = cli("plan", "--model", "deep", "--card", "H100")
    assert (done.status, "4,096 layers at most" in done.err) == (2, True)
