"""--data-weights and --held-out: which rows a run takes of each source, and which it never does."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gradgate
from gradgate import GradgateError, TrainConfig
from gradgate.training.batches.mixing import Mix
from gradgate.training.batches.order import Span
from gradgate.training.planning.plan import plan_run
from tests.gradgate_.chats import THINKING, write_rows
from tests.gradgate_.runs import outcome

A, B = range(12), range(100, 200)
MIX = {"data": ["a.jsonl", "b.jsonl"], "data_weights": [3, 1]}


def rows(numbers):
    """Each has one target, its number."""
    return [
        {"input_ids": [1] * (1 + n % 5) + [n], "labels": [-100] * (1 + n % 5) + [n]}
        for n in numbers
    ]


@pytest.fixture
def plan(cli, qwen3):
    write_rows(Path("a.jsonl"), *rows(A))
    write_rows(Path("b.jsonl"), *rows(B))
    Path("a.txt").write_text("a" * 90 + "x" * 9 + "\n")
    Path("b.txt").write_text("b" * 900 + "y" * 99 + "\n")
    return lambda **options: plan_run(TrainConfig(**{"model": "qwen3", "batch_size": 4} | options))


def targets(batches):
    return [int(n) for batch in batches for n in batch.targets[batch.targets >= 0]]


def trained(plan, steps, **changes):
    data, settings = plan.data.training, replace(plan.settings, **changes)
    return targets(x for step in range(1, steps + 1) for x in data.batches_at(step, settings))


def scored(plan):
    return targets(plan.data.held_out_batches(plan.settings))


def test_every_step_has_the_shares_and_an_epoch_ends_with_the_first_source(plan):
    mixed = plan(**MIX)
    assert mixed.settings.steps == 4
    seen = trained(mixed, 100)
    assert {sum(n in A for n in step) for step in np.reshape(seen, (100, 4)).tolist()} == {3}
    assert sorted(n for n in seen[:16] if n in A) == [*A]
    assert Counter(seen) == dict.fromkeys(A, 25) | dict.fromkeys(B, 1)


def test_the_order_depends_on_the_seed_but_not_on_steps_or_ranks(plan):
    seen = trained(plan(**MIX, steps=5), 9)
    assert trained(plan(**MIX, steps=500), 9) == seen
    assert trained(plan(**MIX | {"data_weights": [0.75, 0.25]}), 9, batch_size=2, ranks=2) == seen
    assert trained(plan(**MIX, seed=1), 9) != seen


def test_packing_leaves_the_shares_those_of_examples(plan):
    write_rows(Path("b.jsonl"), *({"input_ids": [n] * 16, "labels": [-100] * 15 + [n]} for n in B))
    packed = plan(**MIX, pack_len=16)
    epoch = trained(packed, packed.settings.steps)
    assert packed.data.training.rows < 12
    assert packed.data.shapes(packed.settings).trained == {(4, 16)}
    assert (sorted(n for n in epoch if n in A), len(epoch)) == ([*A], 16)


def test_any_cut_of_an_epoch_takes_each_quota_once():
    mix, found = Mix((7, 50, 3, 9), (7, 11, 1, 4)), [[], [], [], []]
    for epoch in range(3):
        for row in range(23):
            [(source, _, span)] = mix.locate(0, Span(epoch, row, row + 1))
            found[source].append(span.epoch * mix.sizes[source] + span.start)
    assert found == [[*range(3 * quota)] for quota in mix.quotas]


def test_streams_are_mixed_by_tokens_and_each_holds_out_its_tail(plan):
    mixed = plan(data=["a.txt", "b.txt"], data_weights=[3, 1], seq_len=10, held_out=0.1)
    assert Counter(trained(mixed, 30)) == {ord("a"): 900, ord("b"): 300}
    assert mixed.data.training.steps_per_epoch(mixed.settings) == 3
    assert bytes(scored(mixed)) == b"x" * 8 + b"\n" + b"y" * 99 + b"\n"
    assert bytes(scored(plan(data="b.txt", seq_len=10, held_out=0.1))) == b"y" * 98 + b"\n"


def test_held_out_examples_are_the_same_for_any_seed_and_never_trained(plan):
    split = plan(**MIX, held_out=0.25)
    held, seen = scored(split), set(trained(split, 120))
    assert (sum(n in A for n in held), sum(n in B for n in held)) == (3, 25)
    assert sorted([*held, *seen]) == [*A, *B]
    assert scored(plan(**MIX, held_out=0.25, seed=1)) == held
    assert len(scored(plan(data=MIX["data"], held_out=0.25))) == 28


def test_the_examples_of_one_conversation_stay_together(plan):
    def conversation(letter):
        reply = {"role": "assistant", "content": letter, "reasoning_content": "."}
        return {"messages": [{"role": "user", "content": "?"}, reply] * 3}

    Path("t.jinja").write_text(THINKING)
    write_rows(Path("c.jsonl"), *map(conversation, "ABCDEFGH"))
    split = plan(data="c.jsonl", chat_template="t.jinja", held_out=0.5)
    assert (len(split.data.training.examples), len(split.data.evaluation.examples)) == (12, 12)
    letters = [
        {n for n in side if "A" <= chr(n) <= "Z"} for side in (trained(split, 3), scored(split))
    ]
    assert sorted([*letters[0], *letters[1]]) == [*b"ABCDEFGH"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (MIX | {"data_weights": [1, 2, 3]}, "has 3 weights, but --data gives 2 sources"),
        (MIX | {"data": ["a.jsonl", "?.jsonl"]}, "a.jsonl is in two sources"),
        (MIX | {"data": ["a.txt", "b.txt"], "seq_len": 200}, "a.txt has 95 tokens to train on"),
        ({"data": "a.jsonl", "held_out": 0.01}, "holds out nothing"),
        ({"data": "a.txt", "held_out": 0.01, "seq_len": 8}, "holds out nothing"),
        (MIX | {"held_out": 0.99}, "leaves no row of a.jsonl to train on"),
        ({"data": "same.jsonl", "held_out": 0.5}, "also trained on"),
    ],
)
def test_what_cannot_be_mixed_or_split_is_refused(plan, options, cause):
    write_rows(Path("same.jsonl"), *rows([7] * 4))
    with pytest.raises(GradgateError, match=cause):
        plan(**options)


@pytest.mark.parametrize(
    ("options", "line"),
    [
        (
            {"data": [rows(A), Path("b.jsonl")]},
            "75.0% of the examples and 75.0% of the trained tokens from ",
        ),
        ({"pack_len": 12}, " from b.jsonl ("),
        (
            {"data": ["a.txt", "b.txt"], "seq_len": 8},
            "25.0% of the tokens from b.txt (0.06 passes)",
        ),
    ],
)
def test_a_mixed_run_resumes_exactly_and_only_as_it_was(plan, cli, capsys, options, line):
    options = MIX | {"held_out": 0.25, "steps": 6, "batch_size": 4} | options
    options |= {"model": "qwen3", "backend": "cpu"}
    assert gradgate.train(**options, out="whole").metrics[-1]["held_out_loss"] > 0
    assert line in capsys.readouterr().out
    with gradgate.Trainer(TrainConfig(**options, out="run")) as trainer:
        next(trainer)
    for change in ("--data-weights=1,1", "--held-out=0.5"):
        assert "other tokens" in cli("train", "--resume", "--out", "run", change).err
    assert cli("train", "--resume", "--out", "run").status == 0
    assert outcome()[0] == outcome("whole")[0]


def test_weights_cannot_be_added_to_a_run_or_miscounted(plan, train):
    flags = "--model=qwen3", "--data", "a.jsonl", "--data", "b.jsonl"
    assert train(*flags).status == 0
    assert "other tokens" in train(*flags, "--resume", "--data-weights=3,1").err
    assert "from a.jsonl (0.25 passes)" in train(*flags, "--data-weights=3,1", "--out=new").out
    assert "has 1 weight" in train(*flags, "--data-weights=1", "--model=no/such", "--out=bad").err


def test_held_out_rows_that_are_too_short_name_their_own_flag(plan):
    with pytest.raises(GradgateError, match="--eval-seq-len 1 "):
        plan(data="b.jsonl", held_out=0.1, eval_seq_len=1)
