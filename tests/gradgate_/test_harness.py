"""`eval --tasks`. tests/crosscheck compares its scores with the harness's own `hf` model's."""

import json
import runpy
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import gradgate
from gradgate.evaluation import likelihood
from gradgate.inference import LazyModel
from gradgate.options.inference import LoadOptions
from gradgate.oracle.engine import OracleEngine
from tests.gradgate_.models import QWEN3, RWKV7, random_weights, write_model
from tests.gradgate_.tasks import ROWS, write_task
from tests.gradgate_.torch_files import write_pth

FIRST = "Question: What is the capital of France?\nAnswer:"


@pytest.fixture(autouse=True)
def shortcuts(monkeypatch, tmp_path):
    """Leave out the harness's own thousands of tasks, and its slowest bookkeeping."""
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(tmp_path / "none/manager.py"))
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *_, **__: 0.0)


@pytest.fixture
def task(tmp_path):
    write = partial(write_task, tmp_path / "tasks")
    for name in ("choice", "reply", "text"):
        write(name)
    return write


@pytest.fixture
def evaluate(cli, qwen3, task):
    base = ("eval", "--backend", "cpu", "--model", qwen3, "--include-path", "tasks")
    return lambda flags: cli(*base, *flags.split())


@pytest.fixture
def samples(evaluate):
    def of(name, flags=""):
        done = evaluate(f"--tasks {name} --json --log-samples {flags}")
        assert done.status == 0, done.err
        return json.loads(done.out)["samples"][name]

    return of


def logprob(model, context, ids):
    return model.logprobs([[*context, *ids[:-1]]], [[-100] * (len(context) - 1) + [*ids]]).sum()


def scorer(folder, backend, seq_len=64, batch_size=None):
    model = LazyModel.of(LoadOptions(model=folder, backend=backend, precision="strict"))
    return likelihood.Scorer(model, seq_len, batch_size)


@pytest.mark.parametrize("flags", ["", "--batch-size 5", "--backend cuda"])
def test_each_choice_gets_its_log_likelihood(samples, qwen3, fake_gpu, flags):
    model = gradgate.load(qwen3, backend="cpu")
    for sample in samples("choice", flags):
        expected = [logprob(model, *map(str.encode, pair)) for pair in sample["arguments"]]
        assert [x for x, _ in sample["filtered_resps"]] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_greedy_continuations_are_told_from_others_that_share_their_row(qwen3, fake_gpu, backend):
    model = gradgate.load(qwen3, backend="cpu", precision="strict")
    a, b, c = model.generate([[1, 2]], 3, temperature=0)[0].ids
    pairs = [([1, 2], [a, b, c]), ([1, 2], [a, b, c ^ 1]), ([1, 2, a, b], [c])]
    pairs += [([1, 2], [a ^ 1, b]), ([7], [])]
    found = scorer(qwen3, backend).likelihoods(pairs)
    assert [x.is_greedy for x in found] == [True, False, True, False, True]
    expected = [*(logprob(model, *pair) for pair in pairs[:-1]), 0]
    assert [x.logprob for x in found] == pytest.approx(expected)
    assert scorer(qwen3, backend).logprobs(pairs) == pytest.approx(expected)


def test_a_gpu_sees_few_shapes_with_bounded_logits(qwen3, fake_gpu, monkeypatch):
    shapes, target_logits = [], OracleEngine.target_logits

    def watched(engine, batch):
        shapes.append(batch.shape)
        return target_logits(engine, batch)

    monkeypatch.setattr(OracleEngine, "target_logits", watched)
    monkeypatch.setattr(likelihood, "MOST_LOGITS", 512 * QWEN3.vocab_size)
    pairs = [([5] * length, [token]) for length in range(1, 150, 7) for token in (1, 2)]
    scorer(qwen3, "cuda", seq_len=1000).likelihoods(pairs)
    assert len(set(shapes)) <= 4
    assert all(256 < B * T <= 512 for B, T in shapes)


def test_the_kernels_agree_with_the_oracle(qwen3):
    pairs = [([1, 2, 3], [4, 5]), ([9] * 20, [6])]
    ours, theirs = (scorer(qwen3, x, batch_size=3).likelihoods(pairs) for x in ("emulated", "cpu"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)


def test_a_long_context_loses_its_start(samples, qwen3):
    model, [first] = (
        gradgate.load(qwen3, backend="cpu"),
        samples("choice", "--seq-len 30 --limit 1"),
    )
    expected = logprob(model, FIRST[-25:].encode(), b" Paris")
    assert first["filtered_resps"][0][0] == pytest.approx(expected, rel=1e-5)


def test_a_whole_text_follows_the_end_of_text_token(samples, qwen3):
    model, [first] = gradgate.load(qwen3, backend="cpu"), samples("text", "--limit 1")
    expected = logprob(model, [258], first["target"].encode())
    assert first["filtered_resps"] == pytest.approx([expected], rel=1e-5)


def test_a_reply_is_greedy_and_ends_before_its_first_stop(samples, task, qwen3):
    model = gradgate.load(qwen3, backend="cpu")
    whole = model.generate([FIRST], 30, temperature=0, chat=False)[0].text
    stop = next(x for x in whole if x not in (whole[0], "\ufffd"))
    task("reply", generation_kwargs={"until": [stop, ""], "max_new_tokens": 30})
    assert samples("reply", "--limit 1")[0]["filtered_resps"] == [whole.partition(stop)[0]]


def test_sampled_replies_differ_from_each_other_but_not_between_runs(samples, task):
    settings = {"until": [], "max_gen_toks": 8, "do_sample": True, "temperature": 2.0}
    task("reply", generation_kwargs=settings, repeats=2)
    [first], [again] = (samples("reply", "--limit 1")[0]["resps"] for _ in range(2))
    assert first == again
    assert first[0] != first[1]


@pytest.mark.parametrize(("prefix", "end"), [(None, ""), ("It is", "It is")])
def test_a_chat_has_the_system_prompt_and_the_examples_as_turns(samples, task, prefix, end):
    task("reply", gen_prefix=prefix)
    [first] = samples("reply", "--limit 1 --apply-chat-template --system Hi --num-fewshot 2")
    prompt = first["arguments"][0][0]
    assert prompt.startswith("<|im_start|>system\nHi<|im_end|>\n<|im_start|>user\nQuestion")
    assert prompt.endswith(f"{FIRST}<|im_end|>\n<|im_start|>assistant\n{end}")
    assert prompt.count("<|im_start|>user") == 3


def test_a_template_of_ones_own_gets_the_thinking_switch(samples, tmp_path):
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    header = "{% if add_generation_prompt %}assistant: {{ enable_thinking }}{% endif %}"
    (tmp_path / "own.jinja").write_text(turns + header)
    [first] = samples("reply", "--limit 1 --chat-template own.jinja --no-thinking")
    assert first["arguments"][0][0] == f"user: {FIRST}<|im_end|>assistant: False"


def test_an_adapter_on_a_4_bit_model_is_scored(samples, train, qwen3):
    assert train("--model", qwen3, "--lora-rank", 2, "--quantize", "nf4", "--lr", 0.1).status == 0
    model = gradgate.load(qwen3, adapter="run", backend="cpu")
    [first] = samples("choice", "--adapter run --limit 1")
    expected = logprob(model, FIRST.encode(), b" Paris")
    assert first["filtered_resps"][0][0] == pytest.approx(expected, rel=1e-5)


def test_rwkv_is_scored_with_the_world_tokenizer(task, tmp_path):
    path = write_pth(tmp_path / "world.pth", random_weights(replace(RWKV7, vocab_size=65536)))
    model, files = gradgate.load(path, backend="cpu"), [task("choice"), task("reply"), task("text")]
    results = model.evaluate(tasks=files, limit=1, log_samples=True, apply_chat_template=True)
    assert results["samples"]["reply"][0]["arguments"][0][0] == f"User: {FIRST}\n\nAssistant:"
    assert results["results"]["text"]["bits_per_byte,none"] > 0


def test_the_table_has_each_task_that_a_pattern_or_a_group_names(evaluate, tmp_path):
    (tmp_path / "tasks/both.yaml").write_text("group: both\ntask: [reply, text]\n")
    done = evaluate("--tasks cho*,both")
    assert done.out.startswith("|")
    for word in ("choice", "acc_norm", "reply", "chrf", "text", "bits_per_byte"):
        assert word in done.out


def test_the_harness_s_own_command_line_takes_the_model(qwen3, task, tmp_path, monkeypatch):
    flags = f"--model gradgate --model_args pretrained={qwen3},precision=strict --device cpu"
    flags += f" --batch_size auto --tasks {task('choice')} --output_path {tmp_path / 'out'}"
    monkeypatch.setattr(sys, "argv", ["lm-eval", "run", *flags.split(), "--apply_chat_template"])
    monkeypatch.setattr("lm_eval.utils.setup_logging", lambda *_, **__: None)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # so that the harness's is undone after
    runpy.run_module("gradgate.evaluation.harness", run_name="__main__")
    [written] = (tmp_path / "out").rglob("results*.json")
    assert json.loads(written.read_text())["n-samples"]["choice"]["effective"] == len(ROWS)


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        ("--tasks choise", {}, "There is no task choise; did you mean choice?"),
        ("--tasks zzz", {}, "There is no task zzz; `lm-eval ls tasks` lists"),
        ("--tasks choice --include-path nowhere", {}, "nowhere is not a folder"),
        ("--tasks choice rows.jsonl", {}, "either data or --tasks"),
        ("rows.jsonl", {}, "--include-path is only for --tasks"),
        ("--tasks choice --columns text=a", {}, "--columns is only for data"),
        ("--tasks choice --no-thinking", {}, "give --apply-chat-template"),
        ("--tasks choice --log-samples", {}, "give --json"),
        ("--tasks choice --seq-len 9", {}, "does not fit in --seq-len 9"),
        ("--tasks reply --seq-len 8", {}, "leaves no room for its prompt"),
        ("--tasks reply", {"generation_kwargs": {"num_beams": 4}}, "with num_beams=4"),
        ("--tasks reply", {"dataset_kwargs": {"data_files": "gone"}}, "cannot load reply (File"),
        ("--tasks reply", {"unsafe_code": True}, "give --confirm-run-unsafe-code"),
        ("--tasks tag", {"unsafe_code": True, "tag": "tag"}, "give --confirm-run-unsafe-code"),
    ],
)
def test_what_cannot_be_run_is_one_line(evaluate, task, flags, changes, message):
    task("reply", **changes)
    done = evaluate(flags)
    assert (done.status, done.out) == (2, "")
    assert message in done.err.splitlines()[-1]


def test_diverged_weights_give_no_score(evaluate, tmp_path):
    huge = {"model.norm.weight": np.full(QWEN3.width, 3e38, np.float32)}
    write_model(tmp_path / "huge", weights=random_weights(QWEN3) | huge)
    assert "not finite" in evaluate("--tasks choice --model huge").err


def test_without_the_harness_the_extra_is_named(evaluate, monkeypatch):
    monkeypatch.setattr("gradgate.evaluation.request.find_spec", lambda name: None)
    assert "install gradgate's extra lm-eval" in evaluate("--tasks choice").err
