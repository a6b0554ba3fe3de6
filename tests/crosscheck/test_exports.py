"""Our folders and `.pth` files, run by their consumers. `pytest -s` shows how close they come."""

import os
import warnings
import zipfile
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers

from gradgate.data.chat.chat import chat_for
from gradgate.export import hugging_face
from gradgate.models import read_source
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.layers import LowRank
from gradgate.oracle.spec.lora import Lora
from gradgate.tokenization.tokenizer import tokenizer_for
from tests.crosscheck.peer_models import in_4_bits, peer_model
from tests.gradgate_.chats import TRIMMING, messages
from tests.gradgate_.exports import export, logits, random_adapter, random_state, trained_on_chats
from tests.gradgate_.models import (
    LLAMA,
    QWEN2,
    QWEN3,
    SMOLLM2,
    edit_json,
    random_weights,
    write_model,
)
from tests.gradgate_.tokenizer_files import TEXT
from tests.gradgate_.torch_files import write_pth
from tests.oracle_.samples import error

os.environ |= {"RWKV_V7_ON": "1", "RWKV_JIT_ON": "0"}  # read when the two packages are imported

IDS = list(TEXT.encode()[:40])
TOLERANCE = 1e-5  # the peers run in float32
CHAT = messages("user", "Hi!", "assistant", "Hello.", "user", "Café?")
RWKV7 = RwkvConfig(256, 128, 512, LowRank(8, 12, 16, 20), rwkv_blocks=2)
RWKVX = replace(RWKV7, rwkv_blocks=4, attention_blocks=2)


def distance(theirs, source, ids=IDS, **options):
    found = error(theirs.detach().float().numpy(), logits(source, ids, **options))
    print(f"logits {found:.1e}")
    return found


def loaded(folder, **options):
    """With every tensor that it expects, and no other."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def run(model, ids=IDS):
    return model(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("quantize", [None, "nf4", "nf4-double"])
@pytest.mark.parametrize("config", [LLAMA, QWEN2, QWEN3], ids=lambda config: config.family)
def test_transformers_loads_a_merged_model(tmp_path, monkeypatch, config, quantize):
    monkeypatch.setattr(hugging_face, "SHARD_BYTES", 40_000)
    base = write_model(tmp_path / "base", config)
    adapter = random_adapter(tmp_path / "adapter", config, base, quantize=quantize)
    theirs = run(loaded(out := export(adapter, tmp_path / "out")))
    assert len(list(out.glob("*.safetensors"))) > 2
    assert distance(theirs, adapter) < TOLERANCE
    assert distance(theirs, base, quantize=quantize) > 1000 * TOLERANCE


def test_a_base_that_bitsandbytes_saved_is_merged_as_peft_runs_it(tmp_path):
    config = replace(QWEN2, width=64, ffn_width=320)
    base = in_4_bits(write_model(tmp_path / "dense", config), double=True)
    base.save_pretrained(tmp_path / "4bit")
    adapter = random_adapter(tmp_path / "adapter", config, tmp_path / "4bit")
    with pytest.warns(UserWarning, match="has no tokenizer"):
        merged = loaded(export(adapter, tmp_path / "out"))
    assert not hasattr(merged.config, "quantization_config")
    unmerged = run(peft.PeftModel.from_pretrained(base, adapter).train())
    assert error(run(merged).detach().numpy(), unmerged.detach().numpy()) < TOLERANCE


@pytest.mark.parametrize("case", ["preset", "own-template", "plain-template"])
def test_a_run_keeps_its_tokens_template_and_stops(tmp_path, case):
    base = write_model(tmp_path / "base")
    (template := tmp_path / "template.jinja").write_text(TRIMMING.replace("\n", ":\n"))
    if case == "plain-template":  # with a BOS that is named, but never added
        edit_json(base / "tokenizer_config.json", chat_template=..., bos_token="<|im_start|>")
    flags = {
        "preset": ("--preset", "llama-tiny"),
        "own-template": ("--model", base, "--chat-template", template),
        "plain-template": ("--model", base, "--lora-rank", 2),
    }
    folder = trained_on_chats(tmp_path, *flags[case])
    source = read_source(folder)
    ours = tokenizer_for(source, None)
    chat = chat_for(source, ours)

    theirs = transformers.AutoTokenizer.from_pretrained(out := export(folder, tmp_path / "out"))
    ids = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert ids == chat.prompt(CHAT)
    assert theirs(TEXT)["input_ids"] == ours.encode(TEXT).tolist()
    assert theirs.decode(ours.encode(TEXT)) == TEXT
    model = loaded(out)
    assert set(np.atleast_1d(model.generation_config.eos_token_id)) == chat.stop_ids
    assert distance(run(model, ids), folder, ids) < TOLERANCE


def test_smollm2_merges_to_the_bits_that_peft_merges_to(tmp_path):
    """peft adds in float32 and then rounds, as we do. Only the sums' order may differ."""
    adapter = random_adapter(tmp_path / "adapter", read_source(SMOLLM2).config, SMOLLM2, size=0.08)
    ours = loaded(out := export(adapter, tmp_path / "out"))
    theirs = peft.PeftModel.from_pretrained(peer_model(SMOLLM2), adapter).merge_and_unload()
    assert ours.dtype == torch.bfloat16
    for name, weight in theirs.state_dict().items():
        assert (ours.state_dict()[name] != weight.bfloat16()).float().mean() < 1e-3
    tokenizers = map(transformers.AutoTokenizer.from_pretrained, (out, SMOLLM2))
    assert len({tuple(each.apply_chat_template(CHAT)["input_ids"]) for each in tokenizers}) == 1
    (out / "model.safetensors").unlink()


def test_peft_loads_what_went_through_entrenars_format(tmp_path):
    base = write_model(tmp_path / "base")
    lora = Lora(4, 6, ("q", "down"), rank_stabilized=True)
    adapter = random_adapter(tmp_path / "adapter", QWEN3, base, lora)
    with pytest.warns(UserWarning, match="all seven"):
        saved = export(adapter, tmp_path / "a.json")
    with warnings.catch_warnings(action="error", category=UserWarning):
        out = export(base, tmp_path / "out", saved, format="peft")
        theirs = peft.AutoPeftModelForCausalLM.from_pretrained(out)
    assert distance(run(theirs), adapter) < TOLERANCE


def tuned_rwkv(folder, config, **changes):
    weights = {n: w / 4 if w.ndim == 2 else w for n, w in random_weights(config).items()}
    base = write_pth(folder / "base.pth", weights)
    return base, random_adapter(folder / "adapter", config, base, size=0.1, **changes)


def rwkv_package(path):
    from rwkv.model import RWKV

    return RWKV(str(path.with_suffix("")), "cpu fp32")


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_the_rwkv_package_loads_a_merged_model(tmp_path, quantize):
    base, adapter = tuned_rwkv(tmp_path, RWKV7, quantize=quantize)
    theirs, _ = rwkv_package(export(adapter, tmp_path / "a.pth")).forward(IDS, None, True)
    assert distance(theirs, adapter) < TOLERANCE
    assert distance(theirs, base, quantize=quantize) > 1000 * TOLERANCE


def test_the_rwkv_package_starts_from_a_tuned_state(tmp_path):
    base, _ = tuned_rwkv(tmp_path, RWKV7)
    start = random_state(tmp_path / "start.pth", RWKV7)
    folder = trained_on_chats(tmp_path, "--model", base, "--adapter", start)
    saved = torch.load(export(folder, tmp_path / "state.pth"), weights_only=True)
    model = rwkv_package(export(base, tmp_path / "a.pth"))

    def started(arranged):
        state = model.generate_zero_state()
        for i in range(RWKV7.rwkv_blocks):
            state[3 * i + 1] = arranged(saved[f"blocks.{i}.att.time_state"])
        return model.forward(IDS, state, True)[0]

    assert distance(started(torch.clone), folder) < TOLERANCE
    assert distance(started(lambda state: state.mT), folder) > 1000 * TOLERANCE


def test_the_rwkv_x_package_loads_a_merged_model(tmp_path):
    from rwkv_x.model import RWKV_X

    _, adapter = tuned_rwkv(tmp_path, RWKVX)
    theirs, _ = RWKV_X(str(export(adapter, tmp_path / "a.pth")), "cpu fp32").forward(
        IDS, None, True
    )
    assert distance(theirs, adapter) < TOLERANCE


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_an_archive_with_64_bit_offsets(tmp_path, monkeypatch, dtype, mmap):
    weights = random_weights(RWKV7)
    base = write_pth(tmp_path / "base.pth", weights)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100_000)  # in place of 2 GiB
    out = export(base, tmp_path / "a.pth", dtype=dtype)
    assert b"PK\x06\x06" in out.read_bytes()[-200:]
    theirs = torch.load(out, weights_only=True, mmap=mmap)
    for name, weight in weights.items():
        assert torch.equal(theirs[name], torch.from_numpy(weight).to(getattr(torch, dtype)))
        assert theirs[name].data_ptr() % 64 == 0


def test_pytorch_passes_over_our_record_and_we_read_its_files_without_crcs(tmp_path):
    out = export(trained_on_chats(tmp_path, "--preset", "rwkvx-tiny"), tmp_path / "a.pth")
    assert read_source(out).config.chunk == 16
    state = torch.load(out, weights_only=True, mmap=True)
    assert state.keys() == set(read_source(out).weights)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(state, tmp_path / "b.pth")
    assert not any(member.CRC for member in zipfile.ZipFile(tmp_path / "b.pth").infolist())
    again = read_source(tmp_path / "b.pth")
    assert (again.config.chunk, again.config.top_k) == (2048, 2)
    np.testing.assert_equal(dict(again.weights), dict(read_source(out).weights))
