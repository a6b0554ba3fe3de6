"""Adapters with an embedding or a head of their own, from peft and to it."""

import warnings
from dataclasses import replace

import peft
import pytest
import torch
import transformers

import gradgate
from tests.crosscheck.peer_models import assert_equal_logits, peer_model
from tests.gradgate_.exports import export, logits
from tests.gradgate_.models import LLAMA, QWEN3, write_base_model, write_model
from tests.gradgate_.test_added_tokens import CHATS, FIRST, NEW, WAYS, prompt
from tests.oracle_.samples import error

BOTH = ["embed_tokens", "lm_head"]
MODELS = pytest.mark.parametrize("config", [LLAMA, QWEN3], ids=["tied", "untied"])


@MODELS
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("growth", [0, 3, -2])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": BOTH},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": BOTH, "ensure_weight_tying": True},
        {"trainable_token_indices": {name: [7, 3] for name in BOTH}},
    ],
    ids=str,
)
def test_we_read_pefts_and_it_reads_ours_back(tmp_path, config, growth, settings):
    base = write_model(tmp_path / "base", replace(config, vocab_size=config.vocab_size + 2))

    def resized():
        model = peer_model(base)
        model.resize_token_embeddings(config.vocab_size + 2 + growth, mean_resizing=False)
        return model

    adapted = peft.get_peft_model(resized(), peft.LoraConfig(r=2, **settings)).eval()
    torch.manual_seed(0)
    for parameter in adapted.parameters():
        parameter.data += 0.1 * parameter.requires_grad * torch.randn_like(parameter)
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    assert_equal_logits(adapted, adapter)
    assert_equal_logits(peer_model(export(adapter, tmp_path / "merged")), adapter)

    run = gradgate.train(model=adapter, data=CHATS, steps=1, backend="cpu", out=tmp_path / "run")
    ours = peft.PeftModel.from_pretrained(resized(), run.folder / "adapter")
    assert_equal_logits(ours, run)
    assert_equal_logits(ours, base, adapter=run.folder)


@MODELS
@pytest.mark.parametrize("way", WAYS)
def test_added_tokens_reach_transformers_and_peft(tmp_path, config, way):
    base = write_base_model(tmp_path / "base", replace(config, vocab_size=FIRST))
    options = {"steps": 3, "lr": 0.01, "backend": "cpu", "out": tmp_path / "run"} | WAYS[way]
    run = gradgate.train(model=base, data=CHATS, add_tokens=NEW, **options).folder
    ids, merged = prompt(run, "1<ask>"), export(run, tmp_path / "merged")
    peers = {merged: peer_model(merged)}
    if way != "whole":
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing.*")
            peers[run / "adapter"] = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
    for folder, peer in peers.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        turns = [{"role": "user", "content": "1<ask>"}]
        assert tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids == ids
        theirs = peer(torch.tensor([ids])).logits[0].detach().numpy()
        assert error(theirs, logits(run, ids)) < 1e-4
