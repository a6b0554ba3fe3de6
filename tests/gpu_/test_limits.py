"""Sizes beyond CUDA's 16-bit grid axes and beyond 32-bit offsets, and very long sums.

A GPU runs them as they are. The emulator runs the same tests on small sizes.
"""

import gc
from dataclasses import replace

import numpy as np
import pytest

from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.jobs import Job
from gradgate.gpu.launches import KernelLaunch
from gradgate.gpu.ops.attention import STAGE_TOKENS, Pattern, attention_backward, attention_forward
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.nf4_matmul import MOST_ROWS
from gradgate.gpu.ops.spans import CHUNK, N
from gradgate.gpu.tensor import FLOAT32, INT32, ceil_div
from gradgate.oracle.ops import attention
from gradgate.oracle.spec.lora import Lora
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import compare, compare_all, to_bfloat16
from gradgate.parity.gate.cases import LLAMA_QLORA, PRECISIONS, QWEN2, QWEN3, RAGGED
from gradgate.parity.gate.cases.large import LargeCase
from gradgate.parity.gate.replay import Replay
from gradgate.parity.ops import SUBJECTS
from gradgate.parity.ops.attention_rounded import BlockwiseAttention
from gradgate.parity.samples import document_positions, random_batch, random_weights, spread
from tests.gpu_.op_programs import RECORDERS, OpProgram, failed, run_poisoned

each_precision = pytest.mark.parametrize("precision", PRECISIONS)

MANY = 65_537
OF_LOGITS = ("matmul", "cross-entropy")
NARROW = {"width": 16, "ffn_width": 24, "layers": 1, "heads": 2, "kv_heads": 1, "head_size": 16}
MODELS = {
    "rwkvx": replace(RAGGED, width=64, attention_blocks=1, top_k=1),
    "qwen3": replace(QWEN3, **NARROW),
    "qwen2-lora": replace(QWEN2, **NARROW, lora=Lora(5, 8)),
}


def sized(runtime, real, emulated):
    return real if runtime.name == "cuda" else emulated


@pytest.mark.parametrize("config", [RAGGED, QWEN2, QWEN3, LLAMA_QLORA])
def test_only_the_first_grid_axis_grows_with_the_batch(emulator, rng, config):
    engine = KernelEngine(emulator, config, random_weights(rng, config), "fast")

    def second_axes(B, T):
        launches = engine.record(Job((B, T), "update")).program.launches
        return {(x.name, x.grid[1]) for x in launches if isinstance(x, KernelLaunch)}

    assert second_axes(1, MANY) == second_axes(MANY, 64) == second_axes(1, MOST_ROWS + 1)


@each_precision
@pytest.mark.parametrize("many", ["tokens", "rows"])
@pytest.mark.parametrize("model", MODELS)
def test_more_tokens_or_heads_than_a_grid_axis_holds(runtime, model, many, precision):
    """Each op of a step, on a sample that includes the last token of the last row."""
    config, count, span = MODELS[model], sized(runtime, MANY, 5), sized(runtime, 256, 2)
    (B, T), starts = (1, count) if many == "tokens" else (count, 3), []
    if model == "rwkvx":
        config = replace(config, chunk=span if many == "tokens" else 1)
    else:  # the oracle's dense attention is quadratic in a document's length
        starts = range(span, T - span, span)
    batch = random_batch(
        np.random.default_rng(0), config.vocab_size, document_positions(B, T, [starts])
    )

    case = LargeCase(model, config, B, T)
    engine, _ = case.prepare(runtime, precision)
    result = case.check(engine, lambda adamw: engine.step([batch], adamw, l2wrap=True).loss)
    assert result.failures == []
    checked = {check.name.partition(".")[0] for check in result.groups[kinds.OPS]}
    assert checked == {call.name for call in engine.last_program.calls}
    assert ("moba_select" in checked) == (model == "rwkvx")


class LastQuery(BlockwiseAttention):
    """The rounded oracle of one row and head, for its last query only."""

    def _blocks(self):
        for begin in range(0, self.q.shape[1], STAGE_TOKENS):
            query, keys = (0, slice(-1, None), 0), (0, slice(begin, begin + STAGE_TOKENS), 0)
            yield query, keys, self.q[query] * self.scale @ self.k[keys].T


@each_precision
def test_the_last_token_attends_to_all_of_one_long_document(runtime, rng, precision):
    """Only that token has an upstream gradient, so the oracle's work is linear in T."""
    p, T = Program(runtime, precision), sized(runtime, MANY, STAGE_TOKENS + 1)
    qkv, dy = to_bfloat16(spread(rng, (T, 3 * N))), np.zeros((1, T, 1, N))
    dy[0, -1] = to_bfloat16(spread(rng, (N,)))
    inputs = runtime.tensor(qkv, p.real), Pattern(runtime.tensor([np.arange(T)], INT32))
    attended = attention_forward(p, *inputs)
    dqkv = attention_backward(p, runtime.tensor(dy[0, :, 0], p.real), *inputs, attended)
    run_once(p, run_poisoned)

    def named(y, dq, dk, dv):
        y, dq, dk, dv = (x.reshape(-1, N) for x in (y, dq, dk, dv))
        return {"y": y[-1], "dq": dq[-1], "dk": dk, "dv": dv}

    got = named(runtime.download(attended.y), *np.hsplit(runtime.download(dqkv), 3))
    q, k, v = np.split(qkv.astype(np.float64).reshape(1, T, 3, N), 3, axis=2)
    y, seen = attention.attention_forward(q[:, -1:], k, v, np.True_)
    expected = named(y, *attention.attention_backward(dy[:, -1:], seen, q[:, -1:], k, v))
    limits = dict.fromkeys(expected, bounds.GATE)
    if precision == "fast":
        alike = LastQuery(q, k, v, None, None, 0, to_bfloat16)
        with np.errstate(all="ignore"):  # the other queries see nothing
            y = alike.forward()
            rounded = {n: x.astype(p.real) for n, x in named(y, *alike.backward(dy, y)).items()}
        errors = compare_all(rounded, expected, bounds.GATE)
        limits = {check.name: bounds.rounded_op_bound(check.error) for check in errors}
    assert failed([compare(n, got[n], expected[n], limits[n]) for n in expected]) == []


def test_a_targets_gradient_does_not_swallow_the_rest_of_the_vocabulary(runtime):
    """Each later term is below half an ulp of the first, so one running sum would lose them all."""
    (rows, C), V = sized(runtime, (4096, 2048), (2, 8)), 49_152
    dlogits = np.full((rows, V), 1e-3 / V, np.float32)  # so many rows that cuBLASLt splits no sum
    dlogits[:, 0] = -1
    p = Program(runtime, "strict")
    dx = matmul(p, runtime.tensor(dlogits, FLOAT32), runtime.tensor(np.ones((V, C)), FLOAT32))
    run_once(p)
    assert np.abs(runtime.download(dx) - dlogits[0].sum(dtype=float)).max() < 1e-4


def rows_past_two_to_the_31(row_size):
    """The fewest of which the last starts past element 2^31."""
    return 2**31 // row_size + 2


def last_row_and_that_row_alone(name, runtime, precision, B, T, C):
    """All that the ops write for it, and their sums over rows. The oracle checks the second."""
    alone, last = (OpProgram(name, runtime, precision, rows, T, C) for rows in (1, B))
    gc.collect()
    if runtime.free_bytes() < last.nbytes + 2**30:
        pytest.skip(f"needs {ceil_div(last.nbytes, 2**30) + 1} GiB of GPU memory")
    replay = Replay()
    alone.run(replay)
    last.run(run_poisoned)
    assert failed(replay.checks()) == []
    expected = {n: runtime.download(x).astype(np.float32) for n, x in alone.written().items()}
    tails = {n: x.reshape(-1)[-expected[n].size :] for n, x in last.written().items()}
    return {n: runtime.download(x).reshape(expected[n].shape) for n, x in tails.items()}, expected


@each_precision
@pytest.mark.parametrize("name", OF_LOGITS)
def test_a_row_of_logits_that_starts_past_two_to_the_31(runtime, name, precision):
    rows, V = sized(runtime, (14_136, 151_936), (3, 20_000))
    assert rows_past_two_to_the_31(151_936) == 14_136
    got, alone = last_row_and_that_row_alone(name, runtime, precision, rows, 1, V)
    assert [n for n in alone if not np.array_equal(got[n], alone[n])] == []


@each_precision
@pytest.mark.parametrize("name", [name for name in RECORDERS if name not in OF_LOGITS])
def test_any_other_ops_last_row_starts_past_two_to_the_31(runtime, monkeypatch, name, precision):
    if "wkv" in name:  # a row alone would be cut into pieces, which round differently
        monkeypatch.setattr(runtime, "processors", 1)
    if name == "fp8":  # a transpose has no last row
        monkeypatch.setattr(SUBJECTS[name], "examples", SUBJECTS[name].far_examples)
    keeps_trace = name in ("wkv", "gated-wkv")
    T, C = 127 if keeps_trace else 31, 64  # with shorter rows the workspace would fill the GPU
    row_size = T * C
    if keeps_trace and precision == "strict":  # all of its tensors would take over 120 GiB
        row_size = ceil_div(T, CHUNK) * N * N  # so only the traces get that far
    if name == "wkv-state":  # and here the states and what WKV saves
        row_size = N * N
    if name in ("wkv-step", "delta-step", "cached-attention", "cached-moba"):
        row_size = T * N * N  # each token has a state or a page
    B = sized(runtime, rows_past_two_to_the_31(row_size), 3)
    got, alone = last_row_and_that_row_alone(name, runtime, precision, B, T, C)
    zeros = {n: float(np.finfo(np.float32).tiny) for n, x in alone.items() if not x.any()}
    assert failed(compare_all(got, alone, bounds.REGROUPED, zeros)) == []
