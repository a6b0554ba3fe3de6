"""SmolLM3, Granite and Mistral against transformers and llama.cpp, from config to export."""

import json

import pytest
import transformers

from gradgate.oracle.spec.families import TRANSFORMERS, read_config
from gradgate.oracle.spec.json_fields import Fields
from tests.crosscheck.test_exports import distance, loaded, run
from tests.crosscheck.test_gguf import TOLERANCE, logit_error
from tests.crosscheck.test_models import ROPES, assert_agrees, saved_adapter, saved_model
from tests.gradgate_.exports import export, random_adapter
from tests.gradgate_.models import NEWER_FAMILIES, write_model

MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.07,
    "residual_multiplier": 0.22,
    "logits_scaling": 8.0,
}
MODELS = {
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "smollm3-interval": ("smollm3", {"no_rope_layer_interval": 2}),
    "smollm3-listed": ("smollm3", {"no_rope_layers": [0, 1], "rope_parameters": ROPES["yarn"]}),
    "granite": ("granite", MULTIPLIERS | {"tie_word_embeddings": True}),
    "granite-yarn": ("granite", MULTIPLIERS | {"rope_parameters": ROPES["yarn"]}),
    "granite-defaults": ("granite", {}),
    "mistral": ("mistral", {"sliding_window": None}),
}
each_family = pytest.mark.parametrize("config", NEWER_FAMILIES, ids=lambda config: config.family)


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_and_every_gradient_whole_and_with_an_adapter(tmp_path, name):
    family, settings = MODELS[name]
    base = saved_model(tmp_path / "base", family, pad_token_id=None, **settings).double()
    assert_agrees(base, tmp_path / "base")
    base.zero_grad()
    peer = saved_adapter(tmp_path / "adapter", base, target_modules="all-linear")
    assert_agrees(peer, tmp_path / "base", adapter=tmp_path / "adapter")


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_absent_keys_get_the_defaults_of_transformers(family):
    given = {"num_hidden_layers": 13}
    theirs = json.loads(transformers.AutoConfig.for_model(family, **given).to_json_string(False))
    bare, filled = (Fields(x | {"model_type": family}, "config") for x in (given, theirs))
    ours, full = read_config(bare), read_config(filled)
    assert (ours.ends, ours.layer_specs) == (full.ends, full.layer_specs)


@each_family
def test_transformers_and_llama_cpp_load_its_exports(tmp_path, config):
    base = write_model(tmp_path / "base", config, pad_token_id=None)
    adapter = random_adapter(tmp_path / "adapter", config, base)
    assert distance(run(loaded(export(adapter, tmp_path / "merged"))), adapter) < TOLERANCE
    assert logit_error(export(adapter, tmp_path / "a.gguf"), adapter) < TOLERANCE
