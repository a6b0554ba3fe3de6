"""A published model, downloaded by name, against what transformers computes with it."""

import json

import pytest

from gradgate.backends import Backend
from gradgate.generation import Generator
from gradgate.inference import LazyModel, losses_of, mean_loss
from gradgate.models import read_source
from gradgate.options.inference import GenerateOptions
from gradgate.training.planning.reader import Reader
from tests.gradgate_.chats import write_rows


@pytest.mark.slow
def test_its_ids_losses_and_greedy_tokens(vectors, tmp_path):
    expected = json.loads((vectors / "smollm2" / "expected.json").read_text("utf-8"))
    source = read_source(expected["model"])
    model = LazyModel(source, lambda: Backend("fast"))
    tokenizer, engine = model.tokenizer, model.engine
    reader = Reader(source, tokenizer)
    chat = reader.chat
    generator = Generator(model, GenerateOptions(tokens=20, temperature=0))
    assert (generator.window.size, len(expected["conversations"])) == (8192, 3)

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
        [reply] = generator.complete([prompt])
        assert reply.ids[: len(reply.ids) - reply.stopped] == case["greedy_ids"]
