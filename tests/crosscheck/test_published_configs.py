"""Keys that published models have in their config.json, read by transformers and by gradgate."""

import json

import numpy as np
import pytest
import torch
import transformers

import gradgate
from gradgate.models import read_description
from gradgate.oracle.ops.rope import rope_frequencies
from gradgate.oracle.spec.layers import Attention
from gradgate.oracle.spec.parameters import parameter_table
from tests.crosscheck.peer_models import peer_model
from tests.crosscheck.published_configs import PUBLISHED
from tests.crosscheck.test_models import without_prefixes
from tests.gradgate_.exports import export
from tests.gradgate_.models import QWEN3, write_model
from tests.oracle_.samples import error

TOLERANCE = 5e-6  # transformers computes RMSNorm and RoPE in float32
IDS = [list(range(3, 40))]
# DeepSeek-R1-0528-Qwen3-8B's.
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 32_768,
    "attn_factor": 0.8782488562869419,
}


@pytest.mark.filterwarnings("ignore:.*attn_factor")
def test_attn_factor_with_and_without_the_key_that_transformers_applies(tmp_path):
    found = []
    for name, scaling in {"published": YARN, "amended": YARN | {"attention_factor": 1.0}}.items():
        keys = {"rope_theta": 1_000_000, "max_position_embeddings": 131_072}
        folder = write_model(tmp_path / name, QWEN3, rope_scaling=scaling, **keys)
        found.append(ours := gradgate.load(folder, backend="cpu", precision="strict").logits(IDS))
        for model in (folder, export(folder, tmp_path / f"{name}-exported", dtype="float32")):
            theirs = peer_model(model, torch.float64)(torch.tensor(IDS)).logits.detach().numpy()
            assert error(ours, np.asarray(theirs)) < TOLERANCE
    assert error(*found) > 1000 * TOLERANCE


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_the_tensors_and_frequencies_of_transformers(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    ours, theirs = (
        read_description(tmp_path).config,
        transformers.AutoConfig.from_pretrained(tmp_path),
    )
    with torch.device("meta"):
        peer = transformers.AutoModelForCausalLM.from_config(text := theirs.get_text_config())
    shapes = {tensor: tuple(x.shape) for tensor, x in peer.state_dict().items()}
    if text.tie_word_embeddings:
        del shapes["lm_head.weight"]
    table = {tensor: p.shape for tensor, p in parameter_table(ours).items()}
    assert without_prefixes(table) == without_prefixes(shapes)

    rotary = type(peer.model.rotary_emb)(text)
    for x in ours.mixers(Attention):
        by_type = f"{'sliding' if x.window else 'full'}_attention_inv_freq"
        expected = getattr(rotary, by_type if hasattr(rotary, by_type) else "inv_freq")
        found = rope_frequencies(x.rope, x.head_size) / (x.rope.short_factors or 1)
        np.testing.assert_allclose(found, expected, rtol=TOLERANCE)
