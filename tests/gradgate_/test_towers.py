"""Folders with towers: their text model is trained, and the rest passes through an export."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import gradgate
from gradgate import GradgateError
from gradgate.formats.huggingface.tokenizer_config import chat_templates
from gradgate.formats.safetensors_file import read_header
from gradgate.inference import context_length
from gradgate.models import read_source
from gradgate.oracle.spec.families.wrappers import NESTED, PREFIXES
from gradgate.oracle.spec.lora import Lora
from tests.gradgate_.exports import export, logits, random_adapter, trained_on_chats
from tests.gradgate_.hub_folders import (
    TOWERS,
    config_from,
    hub_config,
    tower_tensors,
    write_hub_model,
)
from tests.gradgate_.models import CHATML, edit_json, edit_tensors

IDS = list(b"one, two, three")
SPARE = f"{NESTED}layers.3.self_attn.k_proj"  # of a layer that takes another's keys


def stored(folder, file="model.safetensors"):
    tensors, _ = read_header(folder / file)
    return {name: (x.dtype, x.shape, x.raw().tobytes()) for name, x in tensors.items()}


@pytest.mark.parametrize("flags", [(), ("--lora-rank", 2)], ids=["whole", "lora"])
@pytest.mark.parametrize("model_type", TOWERS)
def test_an_export_has_the_bases_names_and_the_bits_of_the_rest(tmp_path, model_type, flags):
    spare = {f"{SPARE}.weight": np.ones((32, 32), "f2")} if model_type == "gemma4" else {}
    base = write_hub_model(tmp_path / "base", model_type, more=spare)
    (base / "preprocessor_config.json").write_text(text := '{"size":  896}')
    before, run = stored(base), trained_on_chats(tmp_path, "--model", base, *flags)
    if not flags:
        shutil.rmtree(base)
    after = stored(out := export(run, tmp_path / "out", dtype="bfloat16"))
    assert after.keys() == before.keys()
    scalars = [name for name in before if name.endswith("layer_scalar")]
    for name in (*tower_tensors(model_type), *spare, *scalars):
        assert after[name] == before[name]
    assert (out / "preprocessor_config.json").read_text() == text
    assert json.loads((out / "config.json").read_text())["text_config"]["dtype"] == "bfloat16"
    assert all(x[0] == "F32" for name, x in after.items() if name.endswith("A_log"))


@pytest.mark.parametrize("names", [["default"], ["default", "tool_use"]])
def test_a_processors_own_template_gives_way_to_the_runs(tmp_path, names):
    base = write_hub_model(tmp_path / "base", "gemma3")
    own = {"image_seq_length": 256, "chat_template": "old"}
    for file in ("processor_config.json", "chat_template.json"):
        (base / file).write_text(json.dumps(own))
    templates = dict.fromkeys(names, CHATML)
    (given := tmp_path / "new.json").write_text(json.dumps({"chat_template": templates}))
    run = trained_on_chats(tmp_path, "--model", base, "--lora-rank", 2, "--chat-template", given)
    expected = {"image_seq_length": 256} | ({"chat_template": templates} if names[1:] else {})
    for folder in (run / "adapter", export(run, tmp_path / "out")):
        assert json.loads((folder / "processor_config.json").read_text()) == expected
        assert not (folder / "chat_template.json").exists()
        assert chat_templates(read_source(folder).model_files) == templates


def test_a_whole_run_outlives_its_base_and_the_checkpoint_that_it_resumed(cli):
    base = write_hub_model(Path("base"), "gemma4")
    before, rows = stored(base), [{"question": "1 + 1?", "answer": "2"}]
    options = {"data": rows, "steps": 6, "save_every": 1, "keep": 1, "backend": "cpu"}
    with gradgate.Trainer(gradgate.TrainConfig(model=base, out="run", **options)) as trainer:
        shutil.rmtree(base)
        next(trainer)
    after = stored(gradgate.train(out="run", resume=True).model.export("out"))
    assert all(after[name] == before[name] for name in tower_tensors("gemma4"))


@pytest.mark.parametrize("prefix", PREFIXES)
def test_an_adapter_fits_its_base_under_any_prefix(tmp_path, prefix):
    base = write_hub_model(tmp_path / "base", "mistral3")
    config = read_source(base).config
    lora = Lora(2, 3, ("q", "down"), tokens=(257,))
    own = random_adapter(tmp_path / "own", config, base, lora)
    other = random_adapter(tmp_path / "other", config.with_prefix(prefix), base, lora)
    ids = [*IDS, 257]
    np.testing.assert_array_equal(logits(other, ids), logits(own, ids))
    assert not np.allclose(logits(own, ids), logits(base, ids), atol=1e-3)


def test_a_runs_adapter_fits_a_copy_of_its_base_with_another_prefix(tmp_path):
    base = write_hub_model(tmp_path / "base", "gemma3")
    copy = write_hub_model(tmp_path / "copy", "gemma3", NESTED)
    run = trained_on_chats(tmp_path, "--model", base, "--lora-rank", 2)
    assert read_source(copy).config.embedding == f"{NESTED}embed_tokens.weight"
    for adapter in (run, run / "adapter"):
        np.testing.assert_allclose(logits(copy, IDS, adapter=adapter), logits(run, IDS), atol=1e-5)


@pytest.mark.parametrize("module", [f"{TOWERS['gemma4']}.q_proj", SPARE])
def test_an_adapter_of_an_idle_module_is_passed_over_until_it_has_learnt(tmp_path, module):
    base = write_hub_model(tmp_path / "base", "gemma4")
    adapter = random_adapter(tmp_path / "adapter", read_source(base).config, base)
    expected, file = logits(adapter, IDS), adapter / "adapter_model.safetensors"
    a, b = (f"base_model.model.{module}.lora_{x}.weight" for x in "AB")
    edit_tensors(file, {a: np.ones((4, 5), "f4"), b: np.zeros((3, 4), "f4")})
    np.testing.assert_array_equal(logits(adapter, IDS), expected)
    edit_tensors(file, {b: np.ones((3, 4), "f4")})
    with pytest.raises(GradgateError, match=f"has trained {b}, but .* only the text model"):
        read_source(adapter)


@pytest.mark.parametrize(
    ("model_type", "outer", "inner", "has_head", "planned", "tied"),
    [
        ("mistral3", ..., None, True, False, False),
        ("mistral3", ..., None, False, False, True),
        ("mistral3", ..., True, False, True, True),
        ("mistral3", True, False, True, False, False),
        ("gemma3", ..., None, False, True, True),
        ("gemma3", False, True, True, False, False),
        ("qwen3_5", True, None, False, True, True),
        ("qwen3_5", False, True, False, False, True),
    ],
)
def test_the_tensors_decide_on_tying_where_the_two_levels_differ(
    tmp_path, model_type, outer, inner, has_head, planned, tied
):
    base = write_hub_model(tmp_path, model_type, tie_word_embeddings=not has_head)
    text = hub_config(model_type, tie_word_embeddings=inner)["text_config"]
    edit_json(base / "config.json", tie_word_embeddings=outer, text_config=text)
    assert config_from(json.loads((base / "config.json").read_text())).tied == planned
    assert read_source(base).config.tied == tied


@pytest.mark.parametrize("name", [f"{NESTED}layers.0.extra.weight", "model.layers.0.mlp.up.weight"])
def test_an_unknown_tensor_of_the_text_model_is_not_taken_for_a_towers(tmp_path, name):
    base = write_hub_model(tmp_path, "gemma4", more={name: np.ones(2, "f4")})
    with pytest.raises(GradgateError, match=r"holds .* which its config has no place for"):
        read_source(base)


def test_the_context_is_the_text_models_or_its_default(tmp_path):
    stated = write_hub_model(tmp_path / "a", "gemma3", max_position_embeddings=99)
    assert context_length(read_source(stated)) == 99
    assert context_length(read_source(write_hub_model(tmp_path / "b", "gemma3"))) == 131_072


@pytest.mark.parametrize(
    ("model_type", "outer", "inner", "cause"),
    [
        ("gemma3", {"text_config": None}, {}, "lacks text_config"),
        ("gemma3", {"text_config": []}, {}, "text_config in .* must be an object"),
        ("gemma3", {}, {"final_logit_softcapping": 9}, "softcapping to 9, but Gemma3ForCond"),
        ("gemma3", {"architectures": ["Gemma3Model"]}, {}, "only Gemma3ForConditionalGeneration"),
        ("gemma4", {"auto_map": {"AutoModel": "a.B"}}, {}, "never runs a model's own code"),
        ("gemma4", {}, {"enable_moe_block": True}, "text_config in .* experts"),
        ("mistral3", {}, {"model_type": "mistral4"}, "only mistral and ministral3 there"),
        ("mistral3", {"quantization_config": {"quant_method": "hqq"}}, {}, "hqq.*in 16 bits"),
        ("qwen3_5", {}, {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("qwen3_5", {}, {"attn_output_gate": False}, "attn_output_gate to false"),
        ("qwen3_5", {}, {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"model_type": "qwen3_5_moe"}, {}, "experts"),
    ],
)
def test_a_plan_refuses_by_name_what_is_not_computed(
    cli, tmp_path, model_type, outer, inner, cause
):
    Path("config.json").write_text(json.dumps(hub_config(model_type, **inner) | outer))
    done = cli("plan", "--model", tmp_path, "--card", "H100")
    assert done.status == 2
    assert re.search(cause, " ".join(done.err.split()))


@pytest.mark.filterwarnings("ignore:entrenar applies")
@pytest.mark.parametrize("model_type", ["phi3", "gemma3", "qwen3_5"])
def test_entrenar_takes_only_llamas_projections(tmp_path, qwen3, model_type):
    base = write_hub_model(tmp_path / "base", model_type)
    adapter = random_adapter(tmp_path / "adapter", read_source(base).config, base)
    with pytest.raises(GradgateError, match="seven projections in each layer"):
        export(adapter, tmp_path / "a.json")
    other = random_adapter(tmp_path / "other", read_source(qwen3).config, qwen3)
    with pytest.raises(GradgateError, match="seven projections in each layer"):
        read_source(base, adapter=export(other, tmp_path / "b.json"))
