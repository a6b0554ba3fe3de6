"""Adapters that `gradgate train` made, run by peft on ids that transformers made."""

import json

import peft
import pytest
import torch
import transformers

from gradgate.cli import main
from tests.gradgate_.chats import messages, write_rows
from tests.gradgate_.models import LLAMA, QWEN2, QWEN3, write_model

CHATS = [messages("user", f"{n} + {n}?", "assistant", f"It is {2 * n}.") for n in (1, 20, 300)]


def peer_loss(model, tokenizer):
    total, count = 0.0, 0
    for chat in CHATS:
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(chat)["input_ids"][:-1]  # without the last line break
        labels = [-100] * len(prompt) + ids[len(prompt) :]
        loss = model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        total, count = total + loss * (len(ids) - len(prompt)), count + len(ids) - len(prompt)
    return total / count


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (QWEN3, "--lora-rank 16"),
        (QWEN2, "--lora-targets q,v,down --lora-alpha 3.5"),
        (LLAMA, "--lora-rank 4 --rank-stabilized"),
    ],
)
def test_peft_computes_our_loss_from_our_adapter(tmp_path, capsys, config, flags):
    base, run = write_model(tmp_path / "base", config), tmp_path / "run"
    data = write_rows(tmp_path / "chats.jsonl", *({"messages": chat} for chat in CHATS))
    common = ["--data", str(data), "--backend", "cpu"]
    training = ["--model", str(base), "--out", str(run), "--steps", "9", "--lr", "1e-2"]
    assert main(["train", *common, *training, *flags.split()]) == 0
    assert main(["eval", *common, "--model", str(run), "--json"]) == 0
    ours = json.loads(capsys.readouterr().out.splitlines()[-1])["loss"]

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter", dtype=torch.float32)
    assert peer_loss(model, tokenizer) == pytest.approx(ours, rel=1e-5)
    with model.disable_adapter():
        assert peer_loss(model, tokenizer) > 1.01 * ours
