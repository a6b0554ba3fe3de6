"""One recipe, written for TRL's SFTTrainer and for gradgate, gives the same loss at every step."""

import datasets
import numpy as np
import peft
import torch
import trl

import gradgate
from gradgate.training.batches.order import generator
from tests.crosscheck.peer_models import peer_model
from tests.gradgate_.chats import messages

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEPS, WARMUP = 50, 5
# TRL finds the replies by these marks. gradgate needs none.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def counting(first):
    """Replies of unequal lengths, so that micro-batches differ in their numbers of targets."""
    words = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    said = words[first % 5 :][: 1 + first % 4]
    return {"messages": messages("user", f"Count {first}.", "assistant", " and ".join(said))}


def with_trl(model, adapter, rows, template, out):
    settings = trl.SFTConfig(
        output_dir=out,
        chat_template_path=str(template),
        assistant_only_loss=True,
        max_steps=STEPS,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=3e-4,
        lr_scheduler_type="cosine_warmup_with_min_lr",
        lr_scheduler_kwargs={"min_lr": 5e-5, "warmup_lr_rate": 0.01},
        warmup_steps=WARMUP + 1,  # it counts the first step at the peak
        adam_beta1=0.85,
        adam_beta2=0.98,
        weight_decay=0.1,
        max_grad_norm=0.5,
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    adapted = peft.PeftModel.from_pretrained(peer_model(model), adapter, is_trainable=True)
    trainer = trl.SFTTrainer(adapted, settings, train_dataset=datasets.Dataset.from_list(rows))
    trainer.train()
    return trainer.state.log_history[:STEPS]


def with_gradgate(model, adapter, rows, template, out):
    return gradgate.train(
        out=out,
        model=model,
        adapter=adapter,
        data=rows,
        chat_template=template,
        train_tokens=False,
        pack=False,
        steps=STEPS,
        batch_size=1,
        accumulation_steps=2,
        lr=3e-4,
        schedule="cosine",
        final_lr=5e-5,
        warmup_steps=WARMUP,
        betas=(0.85, 0.98),
        weight_decay=0.1,
        max_grad_norm=0.5,
        backend="cpu",  # in float32
    ).metrics


def test_the_losses_agree_at_every_step(tmp_path):
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    peft.get_peft_model(peer_model(MODEL), lora).save_pretrained(adapter := tmp_path / "start")
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    rows = [counting(n) for n in range(2 * STEPS)]
    in_our_order = [rows[n] for n in generator(seed=0, epoch=0).permutation(len(rows))]

    ours = with_gradgate(MODEL, adapter, rows, template, tmp_path / "ours")
    theirs = with_trl(MODEL, adapter, in_our_order, template, tmp_path / "theirs")
    losses = np.array([[step["loss"] for step in run] for run in (ours, theirs)])
    print(f"Losses from {losses[0, 0]:.3f} to {losses[0, -1]:.3f}: {np.ptp(losses, 0).max():.1e}")
    assert np.ptp(losses, axis=0).max() < 1e-3
    assert losses[0, -10:].mean() < losses[0, :10].mean() / 2
    np.testing.assert_allclose([x["lr"] for x in ours], [x["learning_rate"] for x in theirs])
    assert min(step["grad_norm"] for step in ours[:10]) > 0.5  # so the clipping counts
