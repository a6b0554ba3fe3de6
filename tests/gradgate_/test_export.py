"""`gradgate export` to Hugging Face and PEFT folders, and what all formats share."""

import errno
import json
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file

from gradgate import GradgateError
from gradgate.export import hugging_face
from gradgate.export.destination import new_file, new_folder
from gradgate.formats.huggingface.adapter import write_adapter
from gradgate.models import read_source
from gradgate.oracle.ops.nf4 import dequantize, quantize
from gradgate.oracle.spec.lora import adapter_names
from gradgate.tokenization.tokenizer import tokenizer_for
from tests.gradgate_.allocations import peak_of
from tests.gradgate_.bitsandbytes_files import MATRICES, write_in_4_bits
from tests.gradgate_.chats import TRIMMING
from tests.gradgate_.exports import export, logits, random_adapter, trained_on_chats
from tests.gradgate_.models import (
    CHATML,
    EMBEDDING,
    LLAMA,
    QWEN2,
    QWEN3,
    edit_json,
    edit_tensors,
    random_weights,
    write_model,
)
from tests.gradgate_.tokenizer_files import TEXT
from tests.oracle_.samples import error

IDS = list(TEXT.encode()[:12])
QUERY = "model.layers.1.self_attn.q_proj"


def values(path):
    return json.loads(path.read_text())


def tensors(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture
def adapter(tmp_path, qwen3):
    return random_adapter(tmp_path / "adapter", QWEN3, qwen3)


@pytest.mark.parametrize("kind", [None, "nf4", "nf4-double"])
@pytest.mark.parametrize("config", [LLAMA, QWEN2, QWEN3], ids=lambda config: config.family)
def test_a_merged_model_gives_the_logits_of_training(cli, tmp_path, config, kind):
    base = write_model(tmp_path / "base", config)
    adapter = random_adapter(tmp_path / "adapter", config, base, quantize=kind)
    done = cli("export", "--model", base, "--adapter", adapter, "--out", "out")
    assert (done.status, done.err) == (0, "")
    assert f"in float32, with the adapter merged onto the {kind or 'original'} base" in done.out
    assert read_source("out").config == config
    assert error(logits("out", IDS), logits(adapter, IDS)) < 1e-6
    assert error(logits("out", IDS), logits(base, IDS, quantize=kind)) > 1e-2


def test_an_update_below_one_quantisation_step_survives(tmp_path, qwen3):
    adapter = random_adapter(tmp_path / "adapter", QWEN3, qwen3, size=0.005, quantize="nf4")
    a, b = (read_source(adapter).weights[name] for name in adapter_names(QUERY))
    rounded = dequantize(quantize(tensors(qwen3)[f"{QUERY}.weight"]))
    merged = tensors(export(adapter, tmp_path / "out"))[f"{QUERY}.weight"]
    assert np.array_equal(quantize(merged).packed, quantize(rounded).packed)  # 4 bits would lose it
    assert error(merged - rounded, 1.5 * b @ a) < 1e-3


@pytest.mark.parametrize(("trained", "onto"), [("nf4", "original"), (None, "nf4")])
def test_another_base_to_merge_onto(tmp_path, qwen3, trained, onto):
    adapter = random_adapter(tmp_path / "adapter", QWEN3, qwen3, quantize=trained)
    out = export(adapter, tmp_path / "out", merge_onto=onto)
    expected = logits(qwen3, IDS, adapter=adapter, quantize="none" if trained else onto)
    assert error(logits(out, IDS), expected) < 1e-6
    assert error(logits(out, IDS), logits(adapter, IDS)) > 1e-3


def test_a_base_that_is_stored_in_4_bits_is_decoded(tmp_path, qwen3):
    base = write_in_4_bits(tmp_path / "4bit", MATRICES[1:], double=True)
    adapter = random_adapter(tmp_path / "adapter", read_source(base).config, base)
    out = export(adapter, tmp_path / "out")
    assert read_source(out).config == QWEN3
    assert error(logits(out, IDS), logits(adapter, IDS)) < 1e-6
    with pytest.raises(GradgateError, match="stores only 4 bits, so --merge-onto original needs"):
        export(adapter, tmp_path / "a", merge_onto="original")
    dense = export(qwen3, tmp_path / "a", adapter, merge_onto="original", allow_other_base=True)
    assert tensors(dense)[MATRICES[0]].tobytes() == tensors(out)[MATRICES[0]].tobytes()
    assert error(logits(dense, IDS), logits(out, IDS)) > 1e-3


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
def test_the_base_keeps_its_type_in_tensors_and_config(tmp_path, dtype):
    base = write_model(tmp_path / "base", dtype=dtype, torch_dtype="float32", use_cache=False)
    out = export(random_adapter(tmp_path / "adapter", QWEN3, base), tmp_path / "out")
    name = np.dtype(dtype).name
    assert {tensor.dtype.name for tensor in tensors(out).values()} == {name}
    named = {"dtype": name, "torch_dtype": name, "eos_token_id": 258}
    assert values(out / "config.json") == values(base / "config.json") | named
    assert tensors(out)[EMBEDDING].tobytes() == tensors(base)[EMBEDDING].tobytes()


def test_a_model_that_was_trained_whole_returns_to_its_bases_type(tmp_path):
    base = write_model(tmp_path / "base", dtype=bfloat16, torch_dtype="bfloat16")
    run = trained_on_chats(tmp_path, "--model", base)
    trained = {n: w.astype(bfloat16).tobytes() for n, w in read_source(run).weights.items()}
    assert {n: w.tobytes() for n, w in tensors(export(run, tmp_path / "out")).items()} == trained


def test_a_preset_gets_a_config_and_a_tokenizer(tmp_path):
    out = export(run := trained_on_chats(tmp_path, "--preset", "llama-tiny"), tmp_path / "out")
    assert np.array_equal(logits(out, IDS), logits(run, IDS))
    tokenizer = tokenizer_for(read_source(out), None)
    assert tokenizer.encode(f"{TEXT}\0").tolist() == [*TEXT.encode(), 0]
    assert tokenizer.stop_ids == {0}
    assert values(out / "config.json")["max_position_embeddings"] == 64


def test_the_runs_template_replaces_the_bases(tmp_path, qwen3):
    (template := tmp_path / "template.jinja").write_text(TRIMMING)
    edit_json(qwen3 / "tokenizer_config.json", eos_token="<|endoftext|>")
    (qwen3 / "generation_config.json").write_text('{"top_k": 20, "eos_token_id": 256}')
    run = trained_on_chats(
        tmp_path, "--model", qwen3, "--lora-rank", 2, "--chat-template", template
    )
    for out in (export(run, tmp_path / "a"), export(qwen3, tmp_path / "b", run / "adapter")):
        assert (out / "chat_template.jinja").read_text() == TRIMMING
        assert "chat_template" not in values(out / "tokenizer_config.json")
        assert values(out / "generation_config.json") == {"top_k": 20, "eos_token_id": [258, 256]}


def test_named_templates_all_stay(tmp_path, qwen3):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": TRIMMING}]
    edit_json(qwen3 / "tokenizer_config.json", chat_template=named)
    assert (
        values(export(qwen3, tmp_path / "out") / "tokenizer_config.json")["chat_template"] == named
    )


def test_a_broken_template_is_refused_unless_it_is_the_models_own(tmp_path, qwen3):
    (template := qwen3 / "chat_template.jinja").write_text("{% if %}")
    with pytest.raises(GradgateError, match=r"chat_template\.jinja"):
        export(qwen3, tmp_path / "out", chat_template=template)
    with pytest.warns(UserWarning, match="exported as it is"):
        assert (export(qwen3, tmp_path / "out") / template.name).read_text() == "{% if %}"


def test_a_tied_head_is_stored_once_and_one_that_differs_is_untied(tmp_path):
    tied = export(write_model(tmp_path / "tied", LLAMA), tmp_path / "a")
    assert values(tied / "config.json")["tie_word_embeddings"] is True
    assert "lm_head.weight" not in tensors(tied)

    base = write_model(tmp_path / "base", LLAMA, random_weights(replace(LLAMA, tied=False)))
    with pytest.warns(UserWarning, match="stay untied"):
        untied = export(base, tmp_path / "b")
    assert values(untied / "config.json")["tie_word_embeddings"] is False
    np.testing.assert_equal(tensors(untied), tensors(base))


def test_an_adapter_on_a_tied_head_is_not_merged(tmp_path):
    adapter = random_adapter(tmp_path / "adapter", LLAMA, write_model(tmp_path / "base", LLAMA))
    edit_json(adapter / "adapter_config.json", target_modules=["q_proj", "lm_head"])
    with pytest.raises(GradgateError, match="lm_head among its target_modules"):
        export(adapter, tmp_path / "out")


def test_an_adapter_reloads_to_equal_logits_and_not_with_a_renamed_key(tmp_path, adapter):
    out = export(adapter, tmp_path / "out", format="peft")
    assert np.array_equal(logits(out, IDS), logits(adapter, IDS))
    name, file = adapter_names(QUERY)[1], out / "adapter_model.safetensors"
    edit_tensors(
        file, {name: ..., name.replace(".weight", ".default.weight"): load_file(file)[name]}
    )
    with pytest.raises(GradgateError, match=f"lacks the tensor {name}"):
        export(out, tmp_path / "merged")


def test_a_large_model_is_sharded_and_never_whole_in_memory(tmp_path, monkeypatch):
    config = replace(QWEN3, width=256, ffn_width=256, head_size=64, layers=24)
    adapter = random_adapter(tmp_path / "adapter", config, write_model(tmp_path / "base", config))
    monkeypatch.setattr(hugging_face, "SHARD_BYTES", 10**7)
    out = tmp_path / "out"
    peak = peak_of(lambda: export(adapter, out))
    index = values(out / "model.safetensors.index.json")
    shards = {file: load_file(out / file) for file in index["weight_map"].values()}
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    assert (len(sizes), sum(sizes)) == (4, index["metadata"]["total_size"])
    assert peak < max(sizes) <= 10**7
    assert all(name in shards[file] for name, file in index["weight_map"].items())


@pytest.mark.parametrize("out", ["out", "out.gguf"])
def test_an_overflow_in_float16_is_refused_and_leaves_nothing(cli, tmp_path, qwen3, out):
    edit_tensors(qwen3 / "model.safetensors", {EMBEDDING: np.full((264, 32), 65_520, np.float32)})
    done = cli("export", "--model", qwen3, "--out", out, "--dtype", "float16")
    assert done.status == 2
    assert "reaches 6.55e+04, which float16 cannot hold; give --dtype bfloat16" in done.err
    assert list(tmp_path.iterdir()) == [qwen3]


def test_a_merge_that_overflows_float32_is_refused(tmp_path, qwen3, adapter):
    source = read_source(adapter)
    huge = {name: np.full(weight.shape, 1e30) for name, weight in source.weights.items()}
    write_adapter(adapter, source.config, huge, str(qwen3))
    with pytest.raises(GradgateError, match="holds NaN or infinity"):
        export(adapter, tmp_path / "out")


@pytest.mark.parametrize("out", ["qwen3", "mine.gguf", "mine.json", "link", "mine.json/inner"])
def test_nothing_is_overwritten(cli, tmp_path, adapter, out):
    for name in ("mine.gguf", "mine.json"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before, done = contents(), cli("export", "--model", adapter, "--out", out)
    assert (done.status, done.err.count("\n"), contents()) == (2, 1, before)
    assert out in done.err


@pytest.mark.parametrize(
    "opened", [lambda path: new_file(path, {}), lambda path: new_folder(path, last="")]
)
def test_nor_is_what_appears_meanwhile(tmp_path, opened):
    with (
        pytest.raises(GradgateError, match="Cannot write"),
        opened(out := tmp_path / "out") as staged,
    ):
        (staged / "file" if staged.is_dir() else staged).write_text("ours")
        out.write_text("mine")
    assert (out.read_text(), list(tmp_path.iterdir())) == ("mine", [out])


def test_an_empty_folder_is_filled_in_place_and_missing_parents_are_made(tmp_path, qwen3):
    (empty := tmp_path / "empty").mkdir()
    inode = empty.stat().st_ino
    outs = export(qwen3, empty), export(qwen3, tmp_path / "a" / "b")
    assert empty.stat().st_ino == inode
    first, second = ({path.name: path.read_bytes() for path in out.iterdir()} for out in outs)
    assert first == second


def test_a_full_disk_leaves_nothing(tmp_path, qwen3, monkeypatch):
    def fill(file, *_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(hugging_face, "write_safetensors", fill)
    with pytest.raises(GradgateError, match=r"Cannot write .*out: No space left on device"):
        export(qwen3, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [qwen3]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--out a.pth", "A .pth holds RWKV, not qwen3"),
        ("--out a.GGUF --format hf", "is named like gguf, but --format is hf"),
        ("--out a.safetensors", "is named like a file, but hf is a folder"),
        ("--out a --dtype q8_0", "q8_0 is for gguf, not for hf"),
        ("--out a --format peft", "has no adapter"),
        ("--out a.json", "has no adapter"),
        ("--out a --format peft --dtype float16", "--dtype is for hf, pth, gguf, not for peft"),
        ("--out a.json --merge-onto nf4", "--merge-onto is for"),
    ],
)
def test_a_request_that_makes_no_sense(cli, tmp_path, qwen3, flags, cause):
    done = cli("export", "--model", qwen3, *flags.split())
    assert (done.status, cause in done.err, list(tmp_path.iterdir())) == (2, True, [qwen3])


@pytest.mark.filterwarnings("ignore:.*attn_factor")
def test_a_key_that_had_no_say_in_training_is_not_left_for_other_tools(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    base = write_model(tmp_path / "base", rope_scaling=yarn | {"attn_factor": 0.878})
    assert values(export(base, tmp_path / "out") / "config.json")["rope_scaling"] == yarn


def test_an_adapters_folder_takes_another_template(tmp_path, qwen3):
    (template := tmp_path / "mine.jinja").write_text(mine := CHATML.replace("\n", ": "))
    adapter = random_adapter(tmp_path / "adapter", QWEN3, qwen3)
    out = export(adapter, tmp_path / "out", format="peft", chat_template=template)
    assert (out / "chat_template.jinja").read_text() == mine
