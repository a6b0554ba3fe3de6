"""The ways in which kernels commonly go wrong, but for the huge sizes of test_limits.py."""

import re
from dataclasses import replace

import numpy as np
import pytest

from gradgate.backends import Backend
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.program import Program, flatten
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.attention import attention_backward, attention_forward
from gradgate.gpu.ops.cross_entropy import cross_entropy
from gradgate.gpu.ops.moba import attention_pattern
from gradgate.gpu.ops.reduce_partials import reduce_partials
from gradgate.gpu.ops.spans import CHUNK, N, longest_span
from gradgate.gpu.ops.wkv import WkvInputs, wkv_backward, wkv_forward
from gradgate.gpu.runtimes import open_runtime
from gradgate.gpu.tensor import FLOAT32, INT32, Tensor
from gradgate.gpu.weights.quantized import QuantizedMatrices
from gradgate.model import Model
from gradgate.models import Source
from gradgate.oracle.model import dense_weights
from gradgate.oracle.ops.nf4 import dequantize, quantize
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import LowRank
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.nf4 import BLOCK
from gradgate.oracle.spec.parameters import Parameter
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import compare_all, to_bfloat16
from gradgate.parity.gate.cases import CASES, LLAMA, LLAMA_QLORA, PRECISIONS, QWEN3, RAGGED
from gradgate.parity.gate.cases.decode import DecodeCase
from gradgate.parity.gate.cases.model import poison_gradients, same_step, structural_zeros
from gradgate.parity.gate.cases.single_ops import Replayed
from gradgate.parity.gate.replay import Replay
from gradgate.parity.gate.whole_model import Problem, check_directions, check_values
from gradgate.parity.ops.wkv import WkvCase
from gradgate.parity.samples import (
    document_positions,
    random_batch,
    random_weights,
    spread,
    uniform,
)
from tests.gpu_.op_programs import RECORDERS, OpProgram, failed, record_again, run_poisoned

pytestmark = pytest.mark.parametrize("precision", PRECISIONS)

# The residual stream cannot be 70 wide, but the vocabulary and the inner widths can.
SEVENTY = {"vocab_size": 70, "ffn_width": 70}
RWKVX = replace(
    RAGGED, **SEVENTY, width=64, low_rank=LowRank(70, 70, 70, 70), attention_blocks=1, chunk=16
)
MODELS = {
    "rwkvx": RWKVX,
    "llama": replace(LLAMA, **SEVENTY, layers=1, heads=2, kv_heads=1),
    "qlora": replace(
        LLAMA_QLORA,
        **SEVENTY,
        layers=1,
        heads=2,
        lora=Lora(3, 2, ("v", "up", "down")),
        unquantized=(),
    ),
}


@pytest.fixture(scope="module")
def guarded(runtime):
    """It raises at the first launch that writes before or after an allocation."""
    return open_runtime(runtime.name, guarded=True)


def run_against_the_oracle(p):
    replay = Replay()
    run_once(p, replay)
    assert failed(replay.checks()) == []


def tensors_of(call):
    named = flatten(call.arguments) | call.results
    return {name: x for name, x in named.items() if isinstance(x, Tensor)}


# ---- Decay ----


def test_the_strongest_decay_for_256_tokens_and_then_the_weakest(runtime, precision):
    p, replay = CASES["wkv7-decay"].case.program(runtime, precision), Replay()
    replay(p)
    assert failed(replay.checks()) == []
    x = {n: runtime.download(x) for call in p.calls for n, x in tensors_of(call).items()}
    assert [name for name in x if not np.isfinite(x[name]).all()] == []

    log_decay = -np.exp(x["w"].astype(np.float64))
    assert (x["w"][:256] == -0.5).all()
    assert np.exp(log_decay[256:]).min() > 1 - 1e-5
    assert np.exp(-log_decay[:147].sum(axis=0)).min() > np.finfo(np.float32).max


# ---- Ragged sizes ----


@pytest.mark.parametrize("T", [1, 15, 17])
@pytest.mark.parametrize("model", MODELS)
def test_lengths_around_a_chunk_of_16_with_widths_of_70(guarded, rng, model, T, precision):
    """Each op and the whole model. Every temporary lies between guard bands of its own."""
    assert CHUNK == RWKVX.chunk == 16
    config, batch = MODELS[model], random_batch(rng, 70, document_positions(2, T))
    zeros = structural_zeros(T)
    weights, replay = random_weights(rng, config), Replay(zeros=zeros)
    engine = KernelEngine(guarded, config, weights, precision, inspector=replay, rest_calls=None)
    poison_gradients(engine)
    loss, grads = engine.loss_and_grads(batch)
    assert failed(replay.checks()) == []

    problem = Problem(config, dense_weights(config, weights, np.float32), [batch], False, (), zeros)
    if precision == "fast":
        assert failed(check_directions(problem, grads)) == []
    else:
        engine.inspector = run_poisoned
        assert failed(check_values(problem, loss, engine.logits(batch), grads)) == []


@pytest.mark.parametrize("T", [1, 15, 17])
def test_a_state_is_carried_through_a_partial_chunk(guarded, T, precision):
    case = WkvCase("ragged", B=2, T=T, carried=True)
    assert Replayed(case).run(guarded, precision).failures == []


# Models need these at any width.
TAKE_70 = ("matmul", "cross-entropy", "tanh", "swiglu", "rope-table", "window", "sum-strips")


@pytest.mark.parametrize("name", RECORDERS)
def test_an_op_takes_a_width_of_70_or_refuses_it(guarded, name, precision):
    try:
        program = OpProgram(name, guarded, precision, B=1, T=17, C=70)
    except ValueError as refusal:
        assert name not in TAKE_70
        assert re.search(r"width that is a multiple of \d+, not \d*0\.", str(refusal))
    else:
        program.run(replay := Replay())
        assert failed(replay.checks()) == []


@pytest.mark.parametrize("model", MODELS)
def test_a_model_of_width_70_is_refused(runtime, model, precision):
    with pytest.raises(GradgateError, match=r"Width 70 is not|not 70;"):
        KernelEngine(runtime, replace(MODELS[model], width=70), {}, precision)


# ---- Views ----

VIEWS = {
    "sliced": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "transposed": lambda x: x.T.copy().T,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("model", ["rwkvx", "qlora"])
def test_views_of_tokens_and_weights_equal_their_copies(runtime, rng, model, view, precision):
    config = MODELS[model]
    ids, targets = map(VIEWS[view], rng.integers(70, size=(2, 2, 3), dtype=np.int32))
    positions = VIEWS[view](document_positions(2, 3, [[2]]))
    weights = {name: VIEWS[view](x) for name, x in random_weights(rng, config).items()}
    assert not any(x.flags.c_contiguous for x in (ids, targets, positions, weights[config.head]))

    def results(given):
        source = Source(config, {name: given(x) for name, x in weights.items()})
        model = Model(source, Backend(precision, runtime))
        result = model.loss_and_grads(given(ids), given(targets), positions=given(positions))
        return model.logits(given(ids)), {"loss": np.array(result.loss)} | result.grads

    (logits, step), (copied_logits, copied_step) = results(np.asarray), results(np.ndarray.copy)
    assert np.array_equal(logits, copied_logits)
    assert failed(same_step(step, copied_step)) == []


@pytest.mark.parametrize("view", VIEWS)
def test_an_uploaded_view_equals_its_copy(runtime, rng, monkeypatch, view, precision):
    monkeypatch.setattr("gradgate.gpu.runtimes.base.PIECE", 16)
    real = Program(runtime, precision).real
    for dtype in (real, np.float64):
        array = VIEWS[view](rng.normal(size=(5, 3, 7)).astype(dtype))
        assert not array.flags.c_contiguous
        assert np.array_equal(runtime.download(runtime.tensor(array, real)), array.astype(real))


def test_a_view_of_a_tensor_equals_numpys_or_is_refused(runtime, precision):
    array = np.arange(30).reshape(5, 3, 2)
    tensor = runtime.tensor(array, Program(runtime, precision).real)
    for index in (1, -1, np.s_[1:3], np.s_[-2:], np.s_[3:9]):
        assert np.array_equal(runtime.download(tensor[index]), array[index])
    for index in (np.s_[::2], np.s_[::-1], np.s_[:, 1], np.s_[..., ::-1], None, [1, 0]):
        with pytest.raises((ValueError, TypeError), match=r"contiguous|integers or slices"):
            tensor[index]
    for other in (array.T, array[:1], 0):
        with pytest.raises(ValueError, match="Cannot upload"):
            runtime.upload(tensor, other)


# What may lie anywhere in a model, besides integers. The kernels touch it an element at a time.
UNALIGNED = {
    "matmul": "a b out",
    "cross_entropy": "weights",
    "rms_norm_backward": "dweight",
    "norm_shift_backward": "stats dvectors",
    "rotary_backward": "dq_norm dk_norm",
    "gated_wkv_backward": "dvectors",
    "pad": "part out",
    "thin_matmul": "add",
    "fill_padding": "x",
    "delta_step": "beta g",
    "crop": "whole out",
    "reduce_partials": "partial total",
    "nf4_encode": "values scales",
    "nf4_decode": "values scales",
    "nf4_matmul": "values scales",
    "adamw_decide": "squares loss settings verdict",
    "adamw_update": "settings verdict factors",
}


@pytest.mark.parametrize("name", RECORDERS)
def test_a_view_that_starts_one_element_in_matches_or_is_refused(guarded, name, precision):
    program = OpProgram(name, guarded, precision, B=1, T=17, C=64)
    program.run(run_poisoned)
    for index, call in enumerate(program.p.calls):
        taken = {}
        for argument, x in flatten(call.arguments).items():
            if not isinstance(x, Tensor) or not x.buffer.memory:  # or it is written only in FP8
                continue
            view = guarded.zeros((x.size + 1,), x.dtype)[1:].reshape(*x.shape)
            guarded.copy(view, x)
            try:
                with program.variants():
                    record_again(Program(guarded, precision), call, {argument: view})
            except ValueError as refusal:
                assert "aligned to 16 bytes" in str(refusal)
                assert x.dtype != INT32 and argument not in UNALIGNED.get(call.name, "").split()
            else:
                taken[argument] = view
        if taken:
            for earlier in program.p.calls[:index]:  # a backward may have overwritten their results
                earlier.run(guarded)
            p = Program(guarded, precision)
            with program.variants():
                record_again(p, call, taken)
            run_against_the_oracle(p)


# ---- Carried state ----


def test_a_random_starting_state_that_is_not_symmetric(runtime, precision):
    p, replay = (
        WkvCase("carried", B=2, T=37, H=2, carried=True).program(runtime, precision),
        Replay(),
    )
    replay(p)
    assert failed(replay.checks()) == []
    assert {"wkv_forward.final_state", "wkv_backward.dstate"} <= {c.name for c in replay.checks()}
    state = runtime.download(p.calls[0].arguments["state"])
    assert np.abs(state - state.mT).mean() > np.abs(state).mean()


def test_two_segments_of_32_tokens_give_the_loss_and_gradients_of_64(runtime, rng, precision):
    """WKV's outputs serve as logits. The state goes forwards, and its gradient backwards."""
    C = 2 * N
    r, k, v, a, b = spread(rng, (5, 64, C), 0.08)
    inputs = r * 8, uniform(rng, (64, C), -6, -0.5), k, v * 8, a, b
    start, targets = spread(rng, (1, 2, N, N)), rng.integers(C, size=64)

    def in_segments_of(T):
        p, loss = Program(runtime, precision), runtime.zeros((1,), FLOAT32)
        positions, span = runtime.tensor([np.arange(T)], INT32), min(32, longest_span(p))
        weights = runtime.tensor([1 / 64, 0], FLOAT32)
        state, dstate, saved, grads = runtime.tensor(start, FLOAT32), None, [], []
        for part in (slice(first, first + T) for first in range(0, 64, T)):
            x = WkvInputs(*(runtime.tensor(array[part], p.real) for array in inputs))
            y, final, wkv_saved = wkv_forward(p, x, positions, span, state)
            losses = cross_entropy(p, y, runtime.tensor(targets[part], INT32), weights, C)
            reduce_partials(p, losses, loss, accumulate=True)
            saved.append((y, x, positions, span, wkv_saved, state))
            state = final
        for arguments in reversed(saved):
            grads.insert(0, wkv_backward(p, *arguments, dstate)._asdict())
            dstate = grads[0].pop("dstate")
        run_against_the_oracle(p)
        tensors = {"loss": [loss], "state": [state], "dstate": [dstate]}
        tensors |= {name: [part[name] for part in grads] for name in grads[0]}
        return {n: np.concatenate([*map(runtime.download, xs)]) for n, xs in tensors.items()}

    whole = {name: x.astype(np.float64) for name, x in in_segments_of(64).items()}
    assert failed(compare_all(in_segments_of(32), whole, bounds.REGROUPED)) == []


def test_a_cache_carries_32_tokens_into_the_next_32(runtime, precision):
    case = DecodeCase("carried", replace(QWEN3, layers=1, heads=2, kv_heads=1), pieces=(32, 32))
    assert case.run(runtime, precision).failures == []


# ---- MoBA ----


def twelve_tokens_in_blocks_of_4(runtime, rng, precision, qkv):
    """qkv (B,12,3,H,N) -> y (B,12,H,N) with `top_k` 1, held to the oracle with its gradients."""
    p, (B, T, _, H, _) = Program(runtime, precision), qkv.shape
    packed = runtime.tensor(qkv.reshape(B * T, -1), p.real)
    positions = runtime.tensor(document_positions(B, T), INT32)
    pattern = attention_pattern(p, packed, positions, chunk=4, top_k=1)
    attended = attention_forward(p, packed, pattern)
    dy = runtime.tensor(spread(rng, attended.y.shape), p.real)
    attention_backward(p, dy, packed, pattern, attended)
    run_against_the_oracle(p)
    return runtime.download(attended.y).reshape(B, T, H, N)


def test_each_query_of_the_third_block_ignores_exactly_one_earlier_block(runtime, rng, precision):
    """Token s has the s-th unit vector as its value, so an output lists its query's weights."""
    qkv = to_bfloat16(spread(rng, (2, 12, 3, 2, N)))
    qkv[:, :, 2] = np.eye(12, N)[:, None]
    seen = twelve_tokens_in_blocks_of_4(runtime, rng, precision, qkv)[..., :12] != 0

    seen = seen.swapaxes(1, 2)  # (B,H,query,key)
    assert (seen[:, :, :8] == np.tri(12)[:8]).all()
    assert (seen[:, :, 8:, 8:] == np.tri(4)).all()
    per_block = seen[:, :, 8:, :8].reshape(2, 2, 4, 2, 4).sum(axis=-1)
    assert (np.sort(per_block) == [0, 4]).all()

    mean_keys = qkv[:, :8, 1].reshape(2, 2, 4, 2, N).mean(axis=2)
    worse = np.einsum("bthn,bshn->bhts", qkv[:, 8:, 0], mean_keys).argmin(axis=-1)
    assert np.array_equal(per_block.argmin(axis=-1), worse)
    assert set(worse.flat) == {0, 1}


def test_later_tokens_never_change_an_earlier_output(runtime, rng, precision):
    """Row t shares its first t tokens with the last row. Its others are new, and larger."""
    qkv = spread(rng, (13, 12, 3, 1, N), 2)
    shared = np.tri(13, 12, -1, dtype=bool)
    qkv = np.where(shared[..., None, None, None], qkv[-1] / 2, qkv)
    y = twelve_tokens_in_blocks_of_4(runtime, rng, precision, qkv)
    assert np.array_equal((y == y[-1]).all(axis=(2, 3)), shared)


# ---- 4-bit blocks ----


def through_4_bits(runtime, precision, weight, double=False):
    """-> the blocks' scales, and the weights decoded. Decoding takes whole runs of 8."""
    p = Program(runtime, precision)
    matrices = QuantizedMatrices(runtime, [Parameter("w", (1, weight.size))])
    encoding = matrices.encoding("w", weight.astype(p.real), double)
    run_once(encoding)
    out = p.empty(1, weight.size + -weight.size % 8)
    matrices.decode(p, "w", out)
    run_once(p, run_poisoned)
    return runtime.download(encoding.calls[0].arguments["scales"]), runtime.download(out)[0]


def test_the_last_scale_of_65_weights_depends_on_one_of_them(guarded, rng, precision):
    for size, last in ((1, -0.375), (100, -0.375), (1, 40)):
        weight = to_bfloat16(np.append(spread(rng, (BLOCK,), size), np.float32(last)))
        scales, decoded = through_4_bits(guarded, precision, weight)
        assert scales.tolist() == [np.abs(weight[:BLOCK]).max(), abs(last)]
        assert np.array_equal(decoded[:65], dequantize(quantize(weight)).astype(decoded.dtype))
        assert decoded[BLOCK:].tolist() == [last, 0, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("zeros", [[0, 2], [0, 1, 2, 3]])
def test_blocks_of_zeros_come_back_as_zeros(guarded, rng, zeros, double, precision):
    blocks = to_bfloat16(spread(rng, (4, BLOCK)))
    blocks[zeros] = 0
    scales, decoded = through_4_bits(guarded, precision, blocks.ravel(), double)
    assert not scales[zeros].any()
    assert not decoded.reshape(4, BLOCK)[zeros].any()
    assert np.array_equal(
        decoded, dequantize(quantize(blocks.ravel(), double)).astype(decoded.dtype)
    )
