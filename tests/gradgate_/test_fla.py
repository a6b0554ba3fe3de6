"""RWKV-7 in flash-linear-attention's layout: reading it, tuning it, and exporting it."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from ml_dtypes import bfloat16
from safetensors.numpy import load_file

from gradgate import GradgateError
from gradgate.data.chat.chat import chat_for
from gradgate.formats.rwkv.fla_config import read_fla_config
from gradgate.models import read_description, read_source
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import LowRank
from gradgate.oracle.spec.lora import Lora
from gradgate.tokenization.tokenizer import read_tokenizer, tokenizer_for
from gradgate.tokenization.world import END, world_vocabulary
from tests.gradgate_.chats import messages, write_rows
from tests.gradgate_.exports import export, logits, random_adapter, random_state
from tests.gradgate_.fla_folders import TEMPLATE, fla_weights, write_fla
from tests.gradgate_.models import RWKV7, byte_tokenizer, edit_json, edit_tensors, random_weights
from tests.gradgate_.runs import outcome, untimed
from tests.gradgate_.tokenizer_files import TEXT
from tests.gradgate_.torch_files import write_pth
from tests.oracle_.samples import error

IDS = list(b"the cat sat")
LAYER = "model.layers.1.attn."
MARKERS = {
    "65530": {"content": "\n\n", "special": True},  # as transformers saves a published tokenizer
    "65531": {"content": "<|im_end|>", "special": True},
    "65532": {"content": "<tool>", "special": False},
}


@pytest.fixture
def fla(tmp_path):
    return write_fla(tmp_path / "fla")


@pytest.fixture
def rwkv7(tmp_path):
    return write_pth(tmp_path / "rwkv7.pth", random_weights(RWKV7))


@pytest.fixture
def world(tmp_path):
    return write_fla(tmp_path / "world", replace(RWKV7, vocab_size=65_536, rwkv_blocks=1))


@pytest.mark.parametrize("fused", [False, True])
def test_a_folder_is_the_same_model_as_its_pth(tmp_path, rwkv7, fused):
    source = read_source(write_fla(tmp_path / "fla", fused=fused))
    np.testing.assert_equal(dict(source.weights), random_weights(RWKV7))
    assert (source.config, source.base_digest) == (RWKV7, read_source(rwkv7).base_digest)


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--lora-rank", 2),
        ("--quantize", "nf4"),
        ("--train-only", "state"),
        ("--add-attention", 1),
    ],
)
def test_it_trains_and_resumes_as_its_pth_does(tmp_path, train, flags):
    weights = {name: weight.astype(bfloat16) for name, weight in random_weights(RWKV7).items()}
    pth = write_pth(tmp_path / "a.pth", {name: w.astype("f4") for name, w in weights.items()})
    assert train("--model", pth, "--save-every", 1, "--out", "other", *flags).status == 0
    fla = write_fla(tmp_path / "fla", fused=True, dtype=bfloat16)
    assert train("--model", fla, "--save-every", 1, *flags).status == 0
    assert untimed() == untimed("other")
    unbroken = outcome()
    Path("run/step-000002.h5").unlink()
    assert train("--resume").status == 0
    assert outcome() == unbroken


def test_the_other_commands_say_what_they_say_of_its_pth(cli, tmp_path, rwkv7, verse):
    fla = write_fla(tmp_path / "fla", max_position_embeddings=4, eos_token_id=list(range(1, 256)))
    for command in (
        ("eval", "--data", verse, "--limit", 1, "--backend", "cpu"),
        ("generate", "--prompt", "the cat", "--tokens", 6, "--temperature", 0, "--backend", "cpu"),
        ("plan", "--card", "4090"),
    ):
        ours, expected = (cli(*command, "--model", model) for model in (fla, rwkv7))
        assert (ours.status, ours.out) == (0, expected.out)


def test_a_description_needs_no_weights(fla):
    (fla / "model.safetensors").unlink()
    assert read_description(fla).config == RWKV7


def test_absent_and_null_sizes_are_flas_defaults():
    def read(**values):
        sizes = {"vocab_size": 9, "hidden_size": 768, "num_hidden_layers": 2}
        config = read_fla_config(Fields(sizes | values, "config.json"))
        return config.ffn_width, config.low_rank

    assert read() == (3072, LowRank(w=64, a=64, v=16, g=128))
    nulls = dict.fromkeys(("v_low_rank_dim", "intermediate_size", "head_dim", "value_dim"))
    assert read(**nulls, hidden_ratio=3.3, num_heads=12) == (2560, LowRank(64, 64, 32, 128))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"head_dim": 32}, "head_dim to 32, but gradgate computes only heads of 64"),
        ({"head_dim": None}, "num_heads to 32"),
        ({"value_dim": 128}, "value_dim to 128"),
        ({"value_dim": [64, 128]}, r"value_dim to \[64, 128\]"),
        ({"attn": {"layers": [1], "num_heads": 1}}, "sets attn to"),
        ({"norm_first": False}, "norm_first to false"),
        ({"norm_bias": None}, "norm_bias to null"),
        ({"norm_eps": 1e-6}, "norm_eps to 1e-06"),
        ({"hidden_act": "gelu"}, "hidden_act to"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings to true"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantization_config to"),
        ({"architectures": ["Rwkv7ForCausalLM"]}, "architectures to"),
        ({"hidden_size": -64, "value_dim": None}, "config.json: width must be"),
        ({"num_hidden_layers": 10**9}, "there are only 69 tensors"),
        ({"num_hidden_layers": 1}, "holds model.layers.1.* no place for"),
        ({"v_low_rank_dim": 4}, r"v_lora.lora.0.weight in .* \(16, 64\), but .* \(4, 64\)"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(fla, changes, cause):
    edit_json(fla / "config.json", **changes)
    with pytest.raises(GradgateError, match=cause):
        read_source(fla)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({LAYER + "x_g": ...}, f"lacks the tensor {LAYER}x_g"),
        ({LAYER + "x_x": np.zeros((6, 64), "f4")}, f"holds {LAYER}x_. and 5 more"),
        ({LAYER + "k_k": np.zeros(64, "i4")}, "is stored as I32"),
    ],
)
def test_a_wrong_tensor_is_named_as_in_the_file(fla, changes, cause):
    edit_tensors(fla / "model.safetensors", changes)
    with pytest.raises(GradgateError, match=cause):
        read_source(fla)


def test_a_pth_is_exported_in_flas_layout_and_back(tmp_path, rwkv7):
    out = export(rwkv7, tmp_path / "out")
    expected = fla_weights(random_weights(RWKV7), RWKV7.rwkv_blocks)
    stored = load_file(out / "model.safetensors")
    assert {n: w.shape for n, w in stored.items()} == {n: w.shape for n, w in expected.items()}
    np.testing.assert_equal(stored, expected)
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == 0
    again = read_source(export(out, tmp_path / "again.pth"))
    assert again.base_digest == read_source(rwkv7).base_digest


def test_a_merged_folder_gives_the_logits_of_training_and_keeps_the_bases_keys(tmp_path):
    base = write_fla(tmp_path / "fla", fused=True, use_l2warp=False)
    adapter = random_adapter(tmp_path / "adapter", RWKV7, base, quantize="nf4")
    out = export(adapter, tmp_path / "out")
    assert error(logits(out, IDS), logits(adapter, IDS)) < 1e-6
    assert error(logits(out, IDS), logits(base, IDS, quantize="nf4")) > 1e-2
    assert json.loads((out / "config.json").read_text())["use_l2warp"] is False


def test_an_adapter_has_its_bases_names_and_fits_either_layout(tmp_path, fla, rwkv7):
    ours = random_adapter(tmp_path / "ours", RWKV7, rwkv7, Lora(4, 6, ("k", "up"), tokens=(5, 3)))
    theirs = export(fla, tmp_path / "theirs", ours, format="peft")
    settings = json.loads((theirs / "adapter_config.json").read_text())
    assert settings["target_modules"] == ["k_proj", "ffn.key"]
    assert settings["trainable_token_indices"].keys() == {"model.embeddings", "lm_head"}
    name = f"base_model.model.{LAYER}k_proj.lora_A.weight"
    assert name in load_file(theirs / "adapter_model.safetensors")
    assert np.array_equal(logits(theirs, IDS), logits(ours, IDS))
    back = export(rwkv7, tmp_path / "back", theirs, format="peft")
    np.testing.assert_equal(*(load_file(x / "adapter_model.safetensors") for x in (back, ours)))

    low_rank = {name.replace("k_proj", "w_lora.lora.0"): np.zeros((4, 64), "f4")}
    edit_tensors(theirs / "adapter_model.safetensors", low_rank)
    with pytest.raises(GradgateError, match="adapts RWKV's low-rank matrices too"):
        read_source(theirs)


def test_a_state_fits_either_layout(tmp_path, fla, rwkv7):
    state = random_state(tmp_path / "state.pth", RWKV7)
    assert np.array_equal(logits(fla, IDS, adapter=state), logits(rwkv7, IDS, adapter=state))


def test_the_published_tokenizer_and_template_give_the_ids_that_the_model_has_learnt(cli, world):
    (world / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))  # the vocabulary counts
    source = read_description(world)
    tokenizer = tokenizer_for(source, None)
    assert (tokenizer.definition, tokenizer.stop_ids) == ("world", {0})
    prompt = chat_for(source, tokenizer).prompt(messages("user", "Hi"))
    assert prompt == [0, *read_tokenizer("world").encode("User: Hi\n\nAssistant: <think")]
    row = {"messages": messages("user", "a", "assistant", "b", "user", "c", "assistant", "d")}
    shown = cli("data", write_rows(Path("rows.jsonl"), row), "--model", world).out
    assert f"{END}User: a\n\nAssistant:⟦ b\n\n⟧User: c\n\nAssistant:⟦ d\n\n⟧" in shown


def test_added_tokens_take_their_ids(world):
    edit_json(world / "tokenizer_config.json", added_tokens_decoder=MARKERS, eos_token="<|im_end|>")
    tokenizer = pickle.loads(pickle.dumps(tokenizer_for(read_description(world), None)))
    ids = tokenizer.encode(text := f"<tool>\n\n<|im_end|>{END}")
    assert (ids.tolist(), tokenizer.stop_ids) == ([65532, 261, 65531, 0], {0, 65531})
    assert ("".join(tokenizer.spell(ids)), "".join(tokenizer.decode(ids))) == (text, "<tool>\n\n")
    assert tokenizer.widths(ids).sum() == len(text)
    assert tokenizer.fingerprint != read_tokenizer("world").fingerprint


def test_the_vocabulary_may_be_spelt_as_transformers_saves_it(world):
    lines = [f"{n} {token!r} {len(token)}\n" for n, token in world_vocabulary().items()]
    (path := world / "rwkv_vocab_v20230424.txt").write_text("".join(lines))
    assert tokenizer_for(read_description(world), None).definition == "world"
    path.write_text("".join([lines[0], "2 b'x' 1\n", *lines[2:]]))
    with pytest.raises(GradgateError, match="differs from"):
        tokenizer_for(read_description(world), None)


def test_another_vocabulary_is_refused(world):
    edit_json(world / "tokenizer_config.json", added_tokens_decoder={"23": MARKERS["65531"]})
    with pytest.raises(GradgateError, match="the World vocabulary has another token 23"):
        tokenizer_for(read_description(world), None)
    (world / "rwkv_vocab_v20230424.txt").rename(other := world / "rwkv_vocab_v2.txt")
    other.write_text("1 'a' 1\n")
    with pytest.raises(GradgateError, match="differs from rwkv_vocab_v20230424"):
        tokenizer_for(read_description(world), None)


def test_an_exported_tokenizer_json_gives_the_worlds_ids(tmp_path, world):
    edit_json(world / "tokenizer_config.json", added_tokens_decoder=MARKERS, add_bos_token=True)
    out = export(world, tmp_path / "out")
    ours, again = (tokenizer_for(read_description(folder), None) for folder in (world, out))
    assert again.fingerprint == ours.fingerprint
    theirs = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    text = f"{TEXT}{' ' * 300}\r\n\n\n<tool>x<|im_end|>(a|b)*\\\0{END}"
    assert theirs.encode(text).ids == [0, *ours.encode(text)]
    assert theirs.decode(ours.encode(text).tolist(), skip_special_tokens=False) == text
    assert (out / "chat_template.jinja").read_text() == TEMPLATE
    assert json.loads((out / "tokenizer_config.json").read_text())["eos_token"] == END


def test_an_exported_template_still_writes_a_blank_line_as_its_eos_token(tmp_path, world):
    edit_json(
        world / "tokenizer_config.json", chat_template=TEMPLATE.replace("\n\n", "{{ eos_token }}")
    )
    for source in map(read_description, (world, export(world, tmp_path / "out"))):
        tokenizer = tokenizer_for(source, None)
        assert 261 in chat_for(source, tokenizer).prompt(messages("user", "Hi"))
