"""entrenar's LoRA checkpoint, written and read."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import gradgate
from gradgate import GradgateError
from gradgate.formats.native.checkpoint import read_trained
from gradgate.models import read_source
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.lora import Lora, adapter_names
from gradgate.oracle.spec.parameters import trainable_table
from tests.gradgate_.exports import export, logits, random_adapter, trained_on_chats
from tests.gradgate_.models import QWEN3, write_model
from tests.gradgate_.runs import in_memory
from tests.oracle_.samples import error

IDS = [5, 200, 7, 7, 90]
QV = ("q", "v")
A, B = adapter_names("model.layers.1.mlp.gate_proj")


def by_the_specification(rank=3):
    """Made without any of our writer."""
    rng = np.random.default_rng(3)

    def module(outputs, inputs):
        sizes = {"a": rank * inputs, "b": outputs * rank}
        lists = {kind + end: rng.random(n) for end, n in sizes.items() for kind in ("", "m_", "v_")}
        numbers = {key: (values / 4).astype("f4").tolist() for key, values in lists.items()}
        return numbers | {"rank": rank, "in_dim": inputs, "out_dim": outputs}

    layers = [
        {x.target: module(x.outputs, x.inputs) for x in QWEN3.layer_spec(0).linears}
        for _ in range(2)
    ]
    sizes = {"hidden_size": 32, "num_layers": 2, "layers": layers}
    return {"step": 40, "rank": rank, "alpha": 4.5, "loss": 1.25} | sizes


def write(path, values, encoding="utf-8"):
    path.write_text(json.dumps(values), encoding)
    return path


def in_float32(path):
    return json.loads(path.read_text(), parse_float=np.float32)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_its_lists_are_row_major_matrices(tmp_path, qwen3, encoding):
    values = by_the_specification()
    source = read_source(qwen3, adapter=write(tmp_path / "a.json", values, encoding))
    gate, moments = values["layers"][1]["gate"], source.optimizer
    assert (source.config.lora, moments.updates, source.loss) == (Lora(3, 4.5), 40, 1.25)
    assert (
        moments.moments["m"].keys()
        == moments.moments["v"].keys()
        == trainable_table(source.config).keys()
    )
    for kind, tensors in {
        "": source.weights,
        "m_": moments.moments["m"],
        "v_": moments.moments["v"],
    }.items():
        assert tensors[A][2, 5] == gate[f"{kind}a"][2 * 32 + 5]
        assert tensors[B][40, 1] == gate[f"{kind}b"][40 * 3 + 1]


def test_all_of_it_survives_a_round_trip(tmp_path, qwen3):
    given = write(tmp_path / "given.json", by_the_specification() | {"alpha": 32.0})
    export(qwen3, tmp_path, given, format="entrenar")
    assert in_float32(tmp_path / "lora-checkpoint-step40.json") == in_float32(given)


@pytest.mark.parametrize("lora", [Lora(4, 6, QV), Lora(32, 64, QV), Lora(4, 3, QV, True)])
def test_entrenars_own_alpha_and_modules_give_the_same_model(tmp_path, qwen3, lora):
    """It reads q and v alone, and scales them by 32 / rank whatever the file says."""
    adapter = random_adapter(tmp_path / "adapter", QWEN3, qwen3, lora)
    values = json.loads(export(adapter, tmp_path / "a.json").read_text())
    weights = read_source(adapter).weights
    for number, layer in enumerate(values["layers"]):
        for name in QV:
            a, b = (
                weights[x]
                for x in adapter_names(
                    f"model.layers.{number}.{TransformerConfig.projections[name]}"
                )
            )
            theirs = np.reshape(layer[name]["b"], b.shape) @ np.reshape(layer[name]["a"], a.shape)
            assert error(32 / lora.rank * theirs, lora.scale * b @ a) < 1e-6
    assert error(logits(qwen3, IDS, adapter=tmp_path / "a.json"), logits(adapter, IDS)) < 1e-6


def test_the_moments_are_those_of_the_restated_adapters_gradients(tmp_path, qwen3):
    def gradients(adapter):
        model = gradgate.load(qwen3, backend="cpu", precision="strict", adapter=adapter)
        return model.loss_and_grads([IDS[:-1]], [IDS[1:]]).grads

    values = by_the_specification()
    before, gate = gradients(write(tmp_path / "a.json", values)), values["layers"][1]["gate"]
    for end, name in {"a": A, "b": B}.items():
        gate[f"m_{end}"], gate[f"v_{end}"] = ((before[name] ** n).ravel().tolist() for n in (1, 2))
    out = export(qwen3, tmp_path / "b.json", write(tmp_path / "a.json", values))
    restated, after = read_source(qwen3, adapter=out), gradients(out)
    assert restated.config.lora == Lora(3, 32)
    for name in (A, B):
        assert error(restated.optimizer.moments["m"][name], after[name]) < 1e-5
        assert error(restated.optimizer.moments["v"][name], after[name] ** 2) < 1e-5


def test_what_entrenar_will_not_apply_is_named_and_stays_in_the_file(tmp_path, qwen3, recwarn):
    adapter = random_adapter(tmp_path / "adapter", QWEN3, qwen3, Lora(4, 6, ("q", "k", "gate")))
    with pytest.warns(UserWarning, match="applies only q and v. The file holds k, gate too"):
        out = export(adapter, tmp_path / "a.json")
    assert read_source(qwen3, adapter=out).weights[B].all()

    plain = export(
        random_adapter(tmp_path / "qv", QWEN3, qwen3, Lora(4, 6, QV)), tmp_path / "b.json"
    )
    recwarn.clear()
    export(qwen3, tmp_path / "c.json", plain)
    assert list(recwarn) == []


def test_a_run_gives_its_newest_step_even_if_a_kill_left_its_adapter_behind(tmp_path, qwen3):
    run = trained_on_chats(tmp_path, "--model", qwen3, "--lora-rank", 2, "--save-every", 1)
    shutil.rmtree(run / "adapter")
    export(run / "step-000002.h5", run / "adapter", format="peft")
    expected = export(run / "step-000003.h5", tmp_path / "a.json")
    assert export(qwen3, tmp_path / "b.json", run).read_bytes() == expected.read_bytes()


def test_a_run_gives_its_step_loss_and_moments(cli, tmp_path, qwen3):
    run = trained_on_chats(tmp_path, "--model", qwen3, "--lora-rank", 2)
    assert cli("export", "--model", run, "--out", "out", "--format", "entrenar").status == 0
    source = read_source(qwen3, adapter=(out := tmp_path / "out" / "lora-checkpoint-step3.json"))
    assert np.array_equal(logits(qwen3, IDS, adapter=out), logits(run, IDS))
    np.testing.assert_equal(
        vars(source.optimizer), in_memory(read_trained(run / "step-000003.h5")[1])
    )
    assert source.optimizer.moments["v"][A].all()
    assert source.loss == json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["loss"]
    assert export(qwen3, tmp_path / "b.json", run).read_bytes() == out.read_bytes()


def test_other_adapters_become_seven_plain_modules_that_can_learn(tmp_path, qwen3):
    lora = Lora(4, 3, ("q", "v"), rank_stabilized=True)
    adapter = random_adapter(tmp_path / "adapter", QWEN3, qwen3, lora)
    with pytest.warns(UserWarning, match="k, o, gate, up, down are added with B = 0"):
        source = read_source(qwen3, adapter=(out := export(adapter, tmp_path / "a.json")))
    assert error(logits(qwen3, IDS, adapter=out), logits(adapter, IDS)) < 1e-6
    assert (source.config.lora, source.optimizer.updates) == (Lora(4, 32), 0)
    assert source.weights[A].all()


def test_it_converts_to_peft_merges_and_trains_on(tmp_path, qwen3):
    given = write(tmp_path / "given.json", by_the_specification())
    expected = logits(qwen3, IDS, adapter=given)
    assert error(logits(qwen3, IDS), expected) > 1e-2
    assert np.array_equal(
        logits(export(qwen3, tmp_path / "p", given, format="peft"), IDS), expected
    )
    assert error(logits(export(qwen3, tmp_path / "merged", given), IDS), expected) < 1e-6
    run = trained_on_chats(tmp_path, "--model", qwen3, "--adapter", given)
    assert read_source(run).config.lora == Lora(3, 4.5)


@pytest.mark.parametrize("backend", ["cpu", "emulated"])
def test_training_goes_on_from_its_moments(train, tmp_path, qwen3, backend):
    given = write(tmp_path / "given.json", by_the_specification())
    flags = "--model", qwen3, "--adapter", given, "--steps", 1, "--backend", backend
    assert "AdamW goes on from the adapter's moments, after 40 updates." in train(*flags).out
    before = read_source(qwen3, adapter=given).optimizer
    after = read_source(qwen3, adapter=export(tmp_path / "run", tmp_path / "next.json")).optimizer
    assert after.updates == 41
    gradient = (after.moments["m"][A] - 0.9 * before.moments["m"][A]) / 0.1
    assert 0 < np.linalg.norm(gradient) < 1
    np.testing.assert_allclose(
        after.moments["v"][A], 0.999 * before.moments["v"][A] + 0.001 * gradient**2, rtol=1e-4
    )


def test_moments_of_zero_are_none_whatever_the_step(train, tmp_path, qwen3):
    adapter = random_adapter(tmp_path / "adapter", QWEN3, qwen3)
    values = json.loads(export(adapter, tmp_path / "a.json").read_text()) | {"step": 500}
    train("--model", qwen3, "--adapter", write(tmp_path / "b.json", values))
    assert read_trained(tmp_path / "run/step-000002.h5")[1].updates == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layers": 3}, "layers 3"),
        ({"width": 64}, "width 64"),
        ({"kv_heads": 4}, "key/value width 64"),
        ({"ffn_width": 96}, "feed-forward width 96"),
    ],
)
def test_other_dimensions_are_refused(tmp_path, change, cause):
    other = write_model(tmp_path / "other", replace(QWEN3, **change))
    with pytest.raises(GradgateError, match=f"made for a model with .* but this one has .*{cause}"):
        read_source(other, adapter=write(tmp_path / "a.json", by_the_specification()))


def test_so_are_those_of_one_module_alone(tmp_path, qwen3):
    values = by_the_specification()
    values["layers"][1]["up"] = values["layers"][1]["down"]
    with pytest.raises(GradgateError, match=r"layers\.1\.mlp\.up_proj.* has shape \(3, 48\)"):
        read_source(qwen3, adapter=write(tmp_path / "a.json", values))


@pytest.mark.parametrize(
    ("where", "change", "cause"),
    [
        ("file", {"layers": None}, "is not an entrenar LoRA checkpoint"),
        ("file", {"num_layers": 3}, "sets num_layers to 3, but it holds 2"),
        ("file", {"hidden_size": 64}, "sets hidden_size to 64"),
        ("file", {"rank": 0}, "rank must be a whole number from 1"),
        ("file", {"rank": {"a": [1]}}, "must be a whole number"),
        ("file", {"step": -1}, "step must be a whole number from 0"),
        ("file", {"alpha": None}, "lacks alpha"),
        ("layer", {"head": {}}, "must hold exactly q, k, v, o, gate, up, down"),
        ("layer", {"gate": []}, "must be an object"),
        ("module", {"rank": 2}, "sets rank to 2, but the checkpoint's is 3"),
        ("module", {"a": [0.5] * 95}, "has 95 numbers, not 3 × 32"),
        ("module", {"a": [[0.5] * 32] * 3}, "must be a flat list of numbers"),
        ("module", {"a": ["0.5"] * 96}, "must be a flat list of numbers"),
        ("module", {"a": [None] * 96}, "must be a flat list of numbers"),
        ("module", {"a": [10**400] * 96}, "must be a flat list of numbers"),
        ("module", {"m_a": [1e39] * 96}, "holds NaN or infinity"),
        ("module", {"v_a": [-1] * 96}, "holds a negative mean of squares"),
    ],
)
def test_a_wrong_value_is_named(tmp_path, qwen3, where, change, cause):
    values = by_the_specification()
    layer = values["layers"][1]
    {"file": values, "layer": layer, "module": layer["gate"]}[where].update(change)
    with pytest.raises(GradgateError, match=re.escape(cause)):
        read_source(qwen3, adapter=write(tmp_path / "a.json", values))


def test_the_wrong_place_for_it_is_named(tmp_path, qwen3, pth):
    (tmp_path / "saves").mkdir()
    path = write(tmp_path / "saves" / "lora-checkpoint-step40.json", by_the_specification())
    for model, adapter, cause in [
        (path, None, "give it as that model's adapter"),
        (qwen3, path.parent, "holds entrenar's checkpoints; give one"),
        (pth, path, "is for a transformer, but this model is RWKV"),
    ]:
        with pytest.raises(GradgateError, match=cause):
            read_source(model, adapter=adapter)


@pytest.mark.filterwarnings("ignore:entrenar")
def test_it_remembers_a_base_in_4_bits(tmp_path, qwen3):
    adapter = random_adapter(tmp_path / "adapter", QWEN3, qwen3, quantize="nf4")
    out = export(adapter, tmp_path / "a.json")
    assert error(logits(qwen3, IDS, adapter=out), logits(adapter, IDS)) < 1e-6
