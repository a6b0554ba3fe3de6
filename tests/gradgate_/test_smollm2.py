"""A published model, downloaded by name, against what transformers computes with it."""

import json
from itertools import islice

import pytest

from gradgate.backends import Backend
from gradgate.generation import Sampler, Writer, context_for
from gradgate.inference import context_length, frozen_engine, losses_of, mean_loss
from gradgate.models import read_source
from gradgate.tokenization.tokenizer import tokenizer_for
from gradgate.training.planning.reader import Reader
from tests.gradgate_.chats import write_rows


@pytest.mark.slow
def test_its_ids_losses_and_greedy_tokens(vectors, tmp_path):
    expected = json.loads((vectors / "smollm2" / "expected.json").read_text("utf-8"))
    source = read_source(expected["model"])
    tokenizer, engine = tokenizer_for(source, None), frozen_engine(source, Backend("fast"))
    reader = Reader(source, tokenizer)
    chat = reader.chat
    context = context_for(engine, context_length(source))
    writer = Writer(context, tokenizer, Sampler(0, 1), chat.stop_ids, seed=0)
    assert (context.window, len(expected["conversations"])) == (8192, 3)

    for case in expected["conversations"]:
        data = reader.read([write_rows(tmp_path / "a.jsonl", {"messages": case["messages"]})], 128)
        ((ids, trained),) = data.examples
        assert (ids.tolist(), trained.tolist()) == (case["input_ids"], case["assistant_positions"])
        assert mean_loss(losses_of(engine, data.each_once(1))) == pytest.approx(
            case["loss"], rel=5e-5
        )

        roles = [message["role"] for message in case["messages"]]
        prompt = chat.prompt(case["messages"][: roles.index("user") + 1])
        assert prompt == case["prompt_ids"]
        assert list(islice(writer.tokens_after(prompt), 20)) == case["greedy_ids"]
