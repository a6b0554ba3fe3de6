"""Stops, streaming, several samples, and the defaults of a generation_config.json."""

import io
import json
import sys

import numpy as np
import pytest

import gradgate
from gradgate import GradgateError
from gradgate.generation.defaults import with_defaults
from gradgate.generation.stops import Stops, stop_automaton
from gradgate.options.inference import GenerateOptions
from gradgate.oracle.spec.errors import OutOfMemoryError
from gradgate.oracle.spec.sampling import STOPPED
from gradgate.tokenization.tokenizer import read_tokenizer
from tests.gradgate_.chats import tokenizer
from tests.gradgate_.models import CHATML
from tests.gradgate_.scripted import script, watch


@pytest.fixture
def model(cli, qwen3):
    return gradgate.load(qwen3, backend="cpu", precision="strict")


@pytest.mark.parametrize(
    ("said", "stop", "text", "count"),
    [
        ("a日😀b", "😀b", "a日", 9),
        ("one, two,, three", [",,", "e, x"], "one, two", 10),
        ("aaab!", "aab", "a", 4),
        ("xabc!", ["bc", "abc"], "x", 4),
        ("a" * 301 + "b!", "a" * 300 + "b", "a", 302),
        ("a <EN", "<END>", "a <EN", 5),
    ],
    ids=range(6),
)
def test_stops_and_characters_that_span_tokens_are_streamed_whole(
    model, monkeypatch, said, stop, text, count
):
    script(monkeypatch, said.encode())
    how = {"tokens": len(said.encode()), "stop": stop, "chat": False}
    stream = model.stream("Hi", **how)
    assert stream.completion is None
    assert "".join(stream) == stream.completion.text == text
    assert (len(stream.completion.ids), stream.completion.stopped) == (count, said != text)
    if count < 100:
        assert model.generate("Hi", **how) == [stream.completion]


def test_the_automaton_stops_at_the_token_that_completes_a_stop(rng):
    world, stops = read_tokenizer("world"), ("\n\nUser:", "abab", "b a", "日本")
    table = stop_automaton(Stops(frozenset({0}), stops), world, 65540)
    assert (table[:, 0] == STOPPED).all()
    words = ["a", "b", "ab", " ", "\n", "\n\n", "User", ":", "日", "本", "the"]
    for _ in range(300):
        ids = world.encode("".join(rng.choice(words, 12))).tolist()
        state, text = 0, ""
        for token, piece in zip(ids, world.spell(ids), strict=True):
            state, text = table[state, token], text + piece
            assert (state == STOPPED) == any(stop in text for stop in stops)
            if state == STOPPED:
                break


def test_a_special_token_has_text_for_a_stop_only_if_it_is_shown():
    for shown, stops in (((), True), ((257,), False)):
        table = stop_automaton(Stops(frozenset(), ("ab",), (), frozenset(shown)), tokenizer(), 264)
        assert (table[table[table[0, 97], 257], 98] == STOPPED) == stops


def test_the_device_draws_nothing_after_a_stop(cli, qwen3, monkeypatch):
    script(monkeypatch, b"a,b;cdefgh")
    rounds = watch(monkeypatch, "sample")
    flags = "generate", "--backend", "cpu", "--model", qwen3, "--prompt", "Hi", "--samples", 2
    assert cli(*flags, "--stop", "x", "--stop", ",b;").out == "a\na\n"
    assert cli(*flags, "--stop-ids", "1,98").out == "a,\na,\n"
    assert len(rounds) == 4 + 3  # a token each; the host would learn of a stop a round later


def test_texts_and_chats_in_one_list_each_have_their_own_stops(model, monkeypatch, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<END>\n{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    script(monkeypatch, b"a<END>b")
    prompts = [[1], [{"role": "user", "content": "Hi"}]]
    found = model.generate(prompts, 7, chat=False, chat_template="t.jinja")
    assert [x.text for x in found] == ["a<END>b", "a"]


def test_a_prompt_that_comes_again_gets_its_further_samples(model):
    a, b, c, d = model.generate(["a", "b"], 4, samples=2, seed=1)
    assert [x.ids for x in model.generate(["b", "a", "b", "a"], 4, seed=1)] == [
        x.ids for x in (c, a, d, b)
    ]
    assert a.ids != b.ids


def test_a_closed_stream_ends_and_gives_its_decoder_back(model):
    stream = model.stream("a", seed=0)
    next(stream)
    assert model._loaded.idle_decoder is None
    stream.close()
    assert model._loaded.idle_decoder
    assert (list(stream), stream.completion) == ([], None)


def test_top_k_points_to_the_samplers_option(model):
    with pytest.raises(GradgateError, match="did you mean sample_top_k"):
        model.generate("a", top_k=5)


def test_streams_may_be_interleaved_or_left_unfinished(model, monkeypatch):
    how = {"tokens": 12, "seed": 0, "chat": False}
    [expected] = model.generate("a", **how)
    stream = model.stream("a", **how)
    first = next(stream)
    next(model.stream("b", **how))
    assert model.generate("a", **how) == [expected]
    assert first + "".join(stream) == expected.text


def test_a_chat_computes_only_its_new_turns(cli, qwen3, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{'a' * 50}\nb\nc"))
    script(monkeypatch, [*b"x", 258])
    fed = watch(monkeypatch, "feed")
    assert cli("generate", "--backend", "cpu", "--model", qwen3).out == "x\n" * 3
    assert [len(ids) for (tokens,) in fed for ids in tokens.values()] == [58, 11, 23, 11, 23, 11]


def test_the_kept_cache_gives_way_to_other_work(model, monkeypatch):
    def logits(batch):
        if model._loaded.idle_decoder:
            raise OutOfMemoryError("No room.")
        return np.zeros(1)

    model.generate("a", 1)
    monkeypatch.setattr(model._engine, "logits", logits)
    assert model.logits([[1]]) == 0


def test_every_option_reaches_the_decoder(model, monkeypatch):
    used = watch(monkeypatch, "use")
    same = {"top_p": 0.5, "min_p": 0.1, "repetition_penalty": 2, "presence_penalty": 3}
    same |= {"frequency_penalty": -1, "temperature": 0.3}
    model.generate("a", 2, sample_top_k=7, **same)
    assert vars(used[0][0]).items() >= (same | {"top_k": 7}).items()


def test_template_options_are_json_or_strings(cli, model, monkeypatch, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ [a, b, c, tools and tools[0].function.name] }}" + CHATML)
    begun = watch(monkeypatch, "begin")
    tools = [{"type": "function", "function": {"name": "f"}}]
    values = {"a": False, "b": "x,y=z", "c": 1, "tools": tools}
    model.generate("Hi", 1, chat_template="t.jinja", template_option=values)
    typed = ("a=false", "b=x,y=z", "c=1", f"tools={json.dumps(tools)}")
    flags = "generate --model qwen3 --backend cpu --prompt Hi --tokens 1 --chat-template t.jinja"
    cli(*flags.split(), *(f"--template-option={pair}" for pair in typed))
    assert begun[0][2] == begun[1][2]
    assert "".join(tokenizer().spell(begun[0][2])).startswith("[False, 'x,y=z', 1, ")


def settings(config, **given):
    files = {"generation_config.json": json.dumps(config)}
    found = with_defaults(GenerateOptions(**given), files)
    return found.temperature, found.top_p, found.sample_top_k, found.repetition_penalty


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({}, {}, (0.8, 0.95, None, None)),
        ({"do_sample": True, "top_p": 0.9, "top_k": None}, {}, (1, 0.9, 50, None)),
        ({"do_sample": True, "top_k": 20, "temperature": -1}, {"temperature": 0}, (0, 1, 20, None)),
        ({"temperature": 0.6}, {}, (0.6, 0.95, None, None)),
        ({"do_sample": False, "top_p": 0, "repetition_penalty": 2}, {}, (0, 0.95, None, 2)),
        ({"do_sample": False}, {"top_p": 0.5}, (0.8, 0.5, None, None)),
        ({"do_sample": False, "temperature": 0.6}, {"samples": 2}, (0.6, 0.95, None, None)),
    ],
)
def test_defaults_come_from_the_models_generation_config(config, given, expected):
    assert settings(config, **given) == expected


@pytest.mark.parametrize(
    ("config", "given", "cause"),
    [
        ({"top_k": -1}, {}, r"top_k in .*generation_config.json must be .* give --sample-top-k"),
        ({"temperature": "hot"}, {}, "temperature in .* must be a finite number"),
        ({"do_sample": 1}, {}, "do_sample in .* must be true or false"),
        ({}, {"stop": ""}, "must not be empty"),
        ({}, {"stop": [1]}, "Each of stop must be a string"),
        ({}, {"stop": "\udce9"}, "not valid UTF-8"),
        ({}, {"template_option": "a"}, "must be NAME=VALUE"),
        ({}, {"template_option": {"messages": []}}, "cannot set messages"),
    ],
)
def test_bad_settings_are_named(config, given, cause):
    with pytest.raises(GradgateError, match=cause):
        settings(config, **given)
