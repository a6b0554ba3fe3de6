"""A base model that is tuned to chat ends its replies, in every tool that runs it."""

import numpy as np
import peft
import pytest
import torch
import transformers

import gradgate
from gradgate.cli import main
from tests.crosscheck.llama_cpp import served
from tests.crosscheck.ollama import ollama_at
from tests.gradgate_.chats import messages, write_rows
from tests.gradgate_.exports import export, logits, trained_on_chats
from tests.gradgate_.models import CHATML, LLAMA, QWEN3, write_base_model, write_model
from tests.oracle_.samples import error

IDS = [257, *b"user\n1", 258, 10, 257]


def run(model, ids):
    return model(torch.tensor([ids])).logits[0].detach().numpy()


@pytest.mark.parametrize("config", [LLAMA, QWEN3], ids=["tied", "untied"])
def test_peft_loads_our_token_rows(tmp_path, config):
    base = write_base_model(tmp_path / "base", config)
    folder = trained_on_chats(tmp_path, "--model", base, "--lora-rank", 2)
    for loader in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        theirs = loader.from_pretrained(folder / "adapter", dtype=torch.float32)
        assert error(run(theirs, IDS), logits(folder, IDS)) < 1e-5


@pytest.mark.parametrize(
    ("config", "indices"),
    [(LLAMA, [258, 257]), (QWEN3, {"embed_tokens": [258, 257], "lm_head": [258, 257]})],
)
def test_we_load_pefts_token_rows_and_have_its_gradients(tmp_path, config, indices):
    base = write_model(tmp_path / "base", config)
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM", init_lora_weights=False, trainable_token_indices=indices
    )
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings)
    rows = {name: p for name, p in theirs.named_parameters() if "trainable_tokens" in name}
    for parameter in rows.values():
        parameter.data += 0.3
    theirs.save_pretrained(tmp_path / "adapter")
    theirs(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()

    ours = gradgate.load(tmp_path / "adapter", backend="cpu", precision="strict")
    grads = ours.loss_and_grads([IDS[:-1]], [IDS[1:]]).grads
    assert len(rows) == (1 if config.tied else 2)
    for name, parameter in rows.items():
        assert error(grads[name.removesuffix(".default")], parameter.grad.numpy()) < 1e-5


def chat(n):
    return messages("user", f"What comes after {n}?", "assistant", f"It is {n + 1}.")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The run in which SmolLM2's base model learns to chat."""
    tmp_path = tmp_path_factory.mktemp("smollm2")
    data = write_rows(tmp_path / "chats.jsonl", *({"messages": chat(n)} for n in range(60)))
    (template := tmp_path / "chatml.jinja").write_text(CHATML)
    flags = [
        "--model",
        "HuggingFaceTB/SmolLM2-135M",
        "--lora-rank",
        "16",
        "--steps",
        "60",
        "--backend",
        "cpu",
    ]
    paths = "--data", data, "--chat-template", template, "--out", (folder := tmp_path / "run")
    assert main(["train", *flags, *map(str, paths)]) == 0
    return folder


def test_smollm2_learns_to_stop_in_60_steps(folder, tmp_path):
    adapter, merged = folder / "adapter", export(folder, tmp_path / "merged")
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    *ids, end, _ = tokenizer.apply_chat_template(chat(70))["input_ids"]
    assert (end, tokenizer.eos_token) == (tokenizer.eos_token_id, "<|im_end|>")
    ours = logits(folder, ids)
    chance = 1 / np.exp(ours[-1] - ours[-1, end]).sum()
    # peft and transformers take an adapter's stop tokens from its base, unless told.
    stops = transformers.GenerationConfig.from_pretrained(adapter)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(
        adapter, dtype=torch.float32, generation_config=stops
    )
    print(f"end marker {chance:.4f}, logits {error(run(theirs, ids), ours):.1e}")
    assert chance > 0.9
    assert error(run(theirs, ids), ours) < 1e-5

    prompt = tokenizer.apply_chat_template(
        chat(70)[:1], add_generation_prompt=True, return_tensors="pt"
    )
    for model in (theirs, transformers.AutoModelForCausalLM.from_pretrained(merged)):
        assert model.generate(**prompt, max_new_tokens=20)[0].tolist() == [*ids, end]
    for model, options in ((theirs, {"tokenizer": tokenizer}), (str(merged), {})):
        pipeline = transformers.pipeline("text-generation", model, **options)
        [result] = pipeline(chat(70)[:1], max_new_tokens=20, do_sample=False)
        assert result["generated_text"] == chat(70)


@pytest.mark.parametrize("dtype", ["bfloat16", "q4_k_m"])
def test_it_chats_and_stops_in_llama_cpp_and_in_ollama(folder, tmp_path, dtype):
    gguf = gradgate.load(folder, backend="cpu").export(tmp_path / "chat.gguf", dtype=dtype)
    question, reply = chat(70)
    with served(gguf) as server:
        assert server.chat([question]) == (reply["content"], "stop")
    with ollama_at(tmp_path) as ollama:
        ollama.create(tmp_path / "chat.gguf.Modelfile")
        answer = ollama.chat([question])
        level = ollama.ask("/api/show", model="ours")["details"]["quantization_level"]
    assert (answer["message"], answer["done_reason"]) == (reply, "stop")
    assert level == {"bfloat16": "BF16", "q4_k_m": "Q4_K_M"}[dtype]
