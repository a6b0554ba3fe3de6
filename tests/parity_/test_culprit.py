"""A failed case names the first op that departs, and the true place."""

import io
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

from gradgate.gpu.blocks.norms import RmsNormBlock
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.program import Call, flatten
from gradgate.gpu.runtimes.emulated import EmulationError
from gradgate.oracle.spec.batch import IGNORED
from gradgate.parity.compare.kinds import OPS
from gradgate.parity.gate.cases import LLAMA, QWEN2, QWEN3_QLORA, RAGGED
from gradgate.parity.gate.cases.decode import DecodeCase
from gradgate.parity.gate.cases.large import LargeCase
from gradgate.parity.gate.cases.model import ModelCase
from gradgate.parity.gate.cases.single_ops import Replayed
from gradgate.parity.gate.replay import Replay
from gradgate.parity.gate.run import run_case
from gradgate.parity.ops.attention import AttentionCase
from gradgate.parity.ops.cross_entropy import LossCase
from gradgate.parity.ops.wkv import WkvCase
from gradgate.parity.report.layers import layers_of
from gradgate.parity.report.printing import print_case
from gradgate.parity.report.results import CaseResult
from gradgate.parity.samples import document_positions, random_batch, random_weights

TINY = replace(LLAMA, width=16, ffn_width=16, head_size=16)
RWKVX = replace(RAGGED, rwkv_blocks=1, attention_blocks=1, chunk=4, top_k=1)
WKV = Replayed(WkvCase("wkv", B=2, T=19, H=2, carried=True))


@pytest.fixture
def spoil(monkeypatch):
    """Makes one element of a result wrong, in the op's `nth` replayed call."""

    def install(op, result, index, nth=0, value=1e3):
        run, calls = Call.run, []

        def spoiling(call, runtime):
            run(call, runtime)
            calls.extend([call] * (call.name == op))
            if call.name == op and len(calls) == nth + 1:
                tensor = (flatten(call.arguments) | call.results)[result]
                array = runtime.download(tensor)
                array[index] = value
                runtime.upload(tensor, array)

        monkeypatch.setattr(Call, "run", spoiling)

    return install


def one_pass(runtime, config, batch, **options):
    """Forward and backward, op by op."""
    replay, weights = Replay(config=config), random_weights(np.random.default_rng(0), config)
    KernelEngine(runtime, config, weights, "strict", inspector=replay, **options).backward(batch)
    return CaseResult("pass", "strict", {OPS: replay.checks()})


def where(result):
    return ", ".join(f"{k} {n}" for k, n in result.culprit.as_json()["position"].items())


def printed(result):
    console = Console(file=io.StringIO(), width=200)
    print_case(console, [result])
    return console.file.getvalue()


def test_a_bug_at_one_token_of_one_head(plant):
    here = "place.row == 1 && place.head / group == 1 && block_row(lane_row(e)) == 15"
    drop = (
        f"dv.channels[0] = RegTile::each([&](int e) {{ return {here} ? 0 : dv.channels[0][e]; }});"
    )
    runtime = plant("attention", "dv.write(", f"{drop} dv.write(")
    result = ModelCase("tiny", TINY, B=2, T=18, micro_batches=2).run(runtime, "strict")
    found = json.loads(json.dumps(result.as_json()))["culprit"]
    assert found["position"].pop("channel") < 16
    assert found | {"call": None, "summary": None} == {
        "check": "op attention_backward.out.v",
        "op": "attention_backward",
        "result": "out.v",
        "step": "step 1, micro-batch 1",
        "call": None,
        "phase": "backward",
        "layer": "model.layers.1",
        "position": {"batch": 1, "token": 15, "key/value head": 1},
        "edges": ["the last of a 16-token tile"],
        "summary": None,
    }
    assert "only batch 1, token 15, key/value head 1" in found["summary"]
    assert "CULPRIT strict: attention_backward is the first op" in printed(result)


@pytest.mark.parametrize(
    ("case", "op", "result", "index", "expected"),
    [
        (WKV, "wkv_backward", "dw", (35, 70), "batch 1, token 16, head 1, channel 6"),
        (
            WKV,
            "wkv_forward",
            "final_state",
            (1, 0, 5, 9),
            "batch 1, head 0, value channel 5, key channel 9",
        ),
        (Replayed(LossCase("loss", B=2, T=3)), "cross_entropy", "logits", (4, 9), "row 4, logit 9"),
        (
            Replayed(AttentionCase("moba", B=2, T=17, H=2, chunk=4, top_k=1)),
            "moba_select",
            "out",
            (1, 12, 1, 0),
            "batch 1, token 12, head 1, choice 0",
        ),
    ],
)
def test_positions_in_single_ops(emulator, spoil, case, op, result, index, expected):
    spoil(op, result, index, value=3)
    assert where(case.run(emulator, "strict")) == expected


@pytest.mark.parametrize(
    ("config", "op", "result", "nth", "index", "expected"),
    [
        (TINY, "rotary_forward", "out", 1, (7, 50), "batch 1, token 2, head 3, channel 2"),
        (
            TINY,
            "rotary_forward",
            "out",
            0,
            (7, 81),
            "batch 1, token 2, key/value head 1, channel 1",
        ),
        (TINY, "swiglu_backward", "gate_up", 0, (4, 19), "batch 0, token 4, gate|up 1, channel 3"),
        (TINY, "rope_table", "out", 0, (6, 1, 3), "batch 1, token 1, cos|sin 1, pair 3"),
        (TINY, "matmul", "out", 10, (9, 3), "row 9, column 3"),  # the head's weight's gradient
        (RWKVX, "norm_shift_forward", "y", 1, (4, 5, 99), "batch 1, token 0, channel 99"),
        (RWKVX, "matmul", "out", 0, (1, 9, 3), "batch 1, token 4, channel 3"),
        (RWKVX, "gated_wkv_backward", "dvectors", 0, (2, 65), "head 1, channel 1"),
    ],
)
def test_positions_in_a_model(emulator, rng, spoil, config, op, result, nth, index, expected):
    spoil(op, result, index, nth)
    batch = random_batch(rng, config.vocab_size, document_positions(2, 5))
    assert where(one_pass(emulator, config, batch)) == expected


@pytest.mark.parametrize(
    ("picks", "row", "expected"),
    [
        (False, 4, "batch 1, token 0, logit 2"),
        (True, 1, "head row 17, batch 1, token 14, logit 2"),
        (True, 9, "head row 25, logit 2"),  # it only fills the bucket
    ],
)
def test_the_heads_rows_are_traced_to_their_tokens(emulator, rng, spoil, picks, row, expected):
    batch = random_batch(rng, 75, document_positions(2, 20))
    if picks:
        batch.targets[:, 1::2] = IGNORED
    spoil("cross_entropy", "logits", (row, 2), nth=1)
    assert where(one_pass(emulator, TINY, batch, logits_per_slice=16 * 75)) == expected


@pytest.mark.parametrize(
    ("op", "result", "index", "expected"),
    [
        ("attention_backward", "out", (-1, -2), "batch 2, token 24, key/value head 3, channel 14"),
        ("attention_forward", "y", (-3, -17), "batch 2, token 22, head 6, channel 15"),
        ("matmul", "out", (-1, -1), "batch 2, token 24, channel 255"),
    ],
)
def test_a_sampled_check_gives_real_positions(emulator, spoil, op, result, index, expected):
    spoil(op, result, index)
    config = replace(TINY, heads=8, kv_heads=4, layers=1)
    failed = LargeCase("large", config, B=3, T=25, updates=False).run(emulator, "strict")
    assert where(failed) == expected
    assert "sampled elements" in failed.culprit.facts["Pattern"]


def test_generation_counts_tokens_from_the_start_of_the_row(emulator, spoil):
    spoil("cached_attention", "out", (0, 17), nth=2)
    failed = DecodeCase("decode", TINY, (5, 1)).run(emulator, "strict")
    assert where(failed) == "batch 0, token 3, head 1, channel 1"


@pytest.mark.parametrize(
    ("config", "recompute"), [(RAGGED, False), (QWEN2, False), (QWEN3_QLORA, True)]
)
def test_a_call_is_in_the_layer_of_the_gradient_it_writes(
    emulator, rng, monkeypatch, config, recompute
):
    monkeypatch.setattr(emulator, "load", lambda variants: None)  # nothing is run
    weights, programs = random_weights(rng, config), []
    engine = KernelEngine(
        emulator, config, weights, "strict", recompute=recompute, inspector=programs.append
    )
    engine.backward(random_batch(rng, config.vocab_size, document_positions(1, 4)))
    store, calls, seen = engine.store, programs[-1].calls, 0
    owners = {store.view(store.grad, name).offset: name for name in store.table}
    for call in calls:
        for tensor, _ in (x for launch in call.launches for x in launch.accesses()):
            if tensor.buffer is store.grad.buffer:
                name, seen = owners[tensor.offset], seen + 1
                ends = dict.fromkeys(("emb", "ln0"), "embedding")
                ends |= {"head": "head", "ln_out": "head", "model.norm": "head"}
                end = next((end for part, end in ends.items() if part in name), None)
                numbered = re.search(r"(model.layers|rwkv.blocks|moba)\.\d", name)
                assert call.layer == (end or numbered[0])
    assert seen >= 10


def test_layers_are_in_the_order_they_run():
    middle = "rwkv.blocks.0", "moba.0", "rwkv.blocks.1", "moba.1"
    assert layers_of(RAGGED) == ("embedding", *middle, "head", "outputs")


def test_ops_that_received_nan_do_not_drown_the_culprit(emulator, spoil):
    spoil("swiglu_forward", "out", (3, 1), nth=3, value=np.nan)  # in the second step
    result = ModelCase("tiny", TINY, B=1, T=5).run(emulator, "strict")
    assert result.culprit.facts["When"].startswith("step 2, ")
    assert (result.culprit.op, result.culprit.layer) == ("swiglu_forward", "model.layers.1")
    assert len(result.failures) > 50
    assert [name for name, c in result.failures if not c.void] == ["op swiglu_forward.out"]
    text = printed(result)
    assert text.count("\nFAIL ") == 1
    assert f"and {len(result.failures) - 1} more failed checks" in text


def test_wrong_wiring_names_the_last_layer_with_wrong_gradients(emulator, monkeypatch):
    backward = RmsNormBlock.backward

    def without_the_residual(self, dy, dresidual=None, *others):
        lost = self._name.startswith("model.layers.2.input")
        return backward(self, dy, None if lost else dresidual, *others)

    monkeypatch.setattr(RmsNormBlock, "backward", without_the_residual)
    result = ModelCase("tiny", replace(TINY, layers=3), B=1, T=5).run(emulator, "strict")
    assert (result.culprit.op, result.culprit.layer) == ("", "model.layers.1")
    assert str(result.culprit).startswith("No op departs from its reference, but model.layers.1.")
    assert printed(result).count("\nFAIL ") == 8 < len(result.failures)


def test_a_fault_is_a_failed_check_of_its_op(emulator, monkeypatch, spoil):
    run = emulator.run

    def faulty(launch):
        if launch.name == "wkv_backward":
            raise EmulationError("wkv_backward wrote outside a tensor.")
        run(launch)

    monkeypatch.setattr(emulator, "run", faulty)
    result = run_case(WKV, emulator, "strict")
    assert [name for name, _ in result.failures] == ["op wkv_backward.launch"]
    assert "wkv_backward wrote outside" in str(result.culprit)

    spoil("wkv_forward", "y", (0, 0))
    assert run_case(WKV, emulator, "strict").culprit.op == "wkv_forward"  # which came first


def test_a_passing_case_has_no_culprit(emulator):
    assert run_case(WKV, emulator, "strict").as_json()["culprit"] is None
