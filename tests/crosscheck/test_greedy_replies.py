"""SmolLM2's greedy replies to real prompts, against transformers'. `pytest -s` shows the counts."""

import json

import pytest
import torch
import transformers

import gradgate
from tests.crosscheck.peer_models import peer_model
from tests.gradgate_.models import SMOLLM2

NEAR_TIE = 1e-3  # between two of the peer's logits, which are float32 and reach about 40


@pytest.mark.parametrize(
    ("count", "tokens"), [(8, 10), pytest.param(50, 64, marks=pytest.mark.slow)]
)
def test_they_differ_only_at_near_ties(data_folder, pytestconfig, count, tokens):
    if count > 8 and pytestconfig.option.markexpr != "slow":
        pytest.skip("it takes minutes; give -m slow")
    rows = json.loads((data_folder / "alpaca.json").read_text("utf-8"))[:count]
    prompts = ["\n\n".join(filter(None, [row["instruction"], row["input"]])) for row in rows]
    model = gradgate.load(SMOLLM2, backend="cpu", precision="strict")
    ours = model.generate(prompts, tokens, temperature=0)
    del model

    # AutoTokenizer drops the step of tokenizer.json that splits at digits, and gives other ids.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM2, padding_side="left")
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    theirs = peer_model(SMOLLM2).generate(
        **batch, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True
    )
    ties, worst = 0, 0.0
    for row, reply in enumerate(ours):
        ids = theirs.sequences[row, batch["input_ids"].shape[1] :].tolist()
        for step, (token, logprob) in enumerate(zip(reply.ids, reply.logprobs, strict=True)):
            logits = theirs.logits[step][row]
            worst = max(worst, abs(logprob - torch.log_softmax(logits, 0)[token].item()))
            if token != ids[step]:
                assert logits[ids[step]] - logits[token] < NEAR_TIE, (prompts[row], step)
                ties += 1
                break
        else:
            assert reply.text == tokenizer.decode(ids, skip_special_tokens=True).removeprefix(" ")
    drawn = sum(len(reply.ids) for reply in ours)
    print(
        f"{count} replies, {drawn} tokens, {ties} near-ties, log-probabilities within {worst:.1e}"
    )
    assert worst < 1e-3
