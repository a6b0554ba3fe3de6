"""A published model's loss on real text, against transformers. `pytest -s` shows both."""

from pathlib import Path

import pytest
import torch
import transformers

import gradgate
from tests.crosscheck.peer_models import peer_model

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text("utf-8")


def test_smollm2_360m_gives_the_loss_of_transformers():
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT)["input_ids"][:129]
    with torch.no_grad():
        theirs = peer_model(MODEL)(row := torch.tensor([ids]), labels=row).loss.item()
    ours = -gradgate.load(MODEL, backend="cpu").logprobs([ids[:-1]], [ids[1:]]).mean()
    print(f"loss {ours:.6f}, and in transformers {theirs:.6f}")
    assert ours == pytest.approx(theirs, rel=1e-5)  # both are in float32
