"""MoBA's lists of queries, which no reference of the gate checks by themselves."""

import numpy as np
import pytest

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.attention import (
    AttentionResult,
    Heads,
    Pattern,
    attention_backward,
    attention_forward,
)
from gradgate.gpu.ops.moba import moba_select
from gradgate.gpu.ops.moba_lists import make_lists
from gradgate.gpu.tensor import INT32
from gradgate.parity.gate.cases.single_ops import Replayed
from gradgate.parity.gate.variants import can_run_hopper, forced
from gradgate.parity.ops.attention import AttentionCase
from gradgate.parity.ops.hopper_moba import GROUPS
from gradgate.parity.samples import document_positions, spread
from tests.gpu_.op_programs import run_poisoned

lists_alone = op(make_lists)


def any_selection(rng, positions, H, chunk, top_k, skew):
    """The larger `skew`, the more queries choose their document's first blocks."""
    blocks = np.arange(positions.shape[1] // chunk)
    scores = rng.random((*positions.shape, H, blocks.size)) + skew * blocks
    scores = np.where(blocks < positions[..., None, None] // chunk, scores, np.inf)
    best = np.argsort(scores)[..., :top_k]
    return np.where(np.isinf(np.take_along_axis(scores, best, axis=-1)), -1, best)


@pytest.mark.parametrize(
    ("T", "chunk", "top_k", "skew"),
    [(701, 50, 3, 0), (701, 7, 3, 1), (1100, 1, 2, 0.001), (9, 9, 1, 0)],
    ids=["even", "all choose alike", "more blocks than a piece", "no choice"],
)
def test_the_lists_are_a_stable_sort_of_the_choices(runtime, rng, T, chunk, top_k, skew):
    p, positions = Program(runtime, "fast"), document_positions(2, T, [(T // 9, T // 8, T // 2)])
    selected = any_selection(rng, positions, 2, chunk, top_k, skew)
    lists = lists_alone(p, runtime.tensor(selected, INT32), runtime.tensor(positions, INT32), chunk)
    run_once(p, run_poisoned)
    queries, firsts, starts, places = map(runtime.download, lists)

    for row, head in np.ndindex(2, 2):
        chosen = selected[row, :, head]
        first = ((np.arange(T) - positions[row])[:, None] + chosen * chunk).ravel()
        made = np.flatnonzero(chosen >= 0)
        order = made[np.argsort(first[made], kind="stable")]
        assert np.array_equal(queries[row, head, : order.size], order // top_k)
        assert np.array_equal(firsts[row, head, : order.size], first[order])
        slots = np.arange(T // chunk + 1)
        assert np.array_equal(starts[row, head], np.searchsorted(first[order] // chunk, slots))
        expected = np.full(T * top_k, -1)
        expected[order] = np.arange(order.size)
        assert np.array_equal(places[row, head].ravel(), expected)


@pytest.mark.parametrize("chunk", [1, 16, 512])
def test_the_sorts_memory_is_linear_in_the_choices_however_small_the_blocks(emulator, chunk):
    p, T = Program(emulator, "fast"), 2**20
    selected = p.empty(1, T, 1, 3, dtype=INT32)
    lists_alone(p, selected, p.empty(1, T, dtype=INT32), chunk)
    assert max(x.size for launch in p.launches for x, _ in launch.accesses()) <= 2 * selected.size


def test_later_choices_change_no_bit_of_earlier_gradients(runtime, rng):
    """They move every list but the first. In float32, another grouping of a sum would show."""
    T, cut = 100, 70
    qkv, dy = spread(rng, (T, 192)), spread(rng, (T, 64)) * (np.arange(T) < cut)[:, None]

    def gradients():
        p, positions = Program(runtime, "strict"), runtime.tensor(document_positions(1, T), INT32)
        packed = runtime.tensor(qkv, p.real)
        pattern = Pattern(positions, moba_select(p, packed, positions, chunk=12, top_k=1), 12)
        attended = attention_forward(p, packed, pattern)
        dqkv = attention_backward(p, runtime.tensor(dy, p.real), packed, pattern, attended)
        run_once(p, run_poisoned)
        return runtime.download(attended.starts), runtime.download(dqkv)[:cut]

    starts, before = gradients()
    qkv[cut:, :64] *= -1
    moved, after = gradients()
    assert not np.array_equal(starts, moved)
    assert np.array_equal(before, after)


def test_heads_may_fill_several_bands_and_a_part_of_one(runtime, monkeypatch):
    monkeypatch.setattr("gradgate.gpu.ops.attention.BAND_BLOCKS", 4)
    case = AttentionCase("bands", B=1, T=130, H=3, chunk=40, top_k=1)
    assert Replayed(case).run(runtime, "fast").failures == []


def test_what_the_lists_cannot_serve_is_refused(emulator):
    p = Program(emulator, "fast")

    def pattern(T, H):
        return Pattern(p.empty(1, T, dtype=INT32), p.empty(1, T, H, 2, dtype=INT32), 4)

    with pytest.raises(ValueError, match="a key head for each"):
        attention_forward(p, p.empty(16, 256), pattern(16, 2), Heads(group=2))
    with pytest.raises(ValueError, match="choices"):
        attention_forward(p, p.empty(2**29 + 1, 192), pattern(2**29 + 1, 1))
    qkv = p.empty(16, 192)
    without_lists = AttentionResult(*attention_forward(p, qkv, pattern(16, 1))[:2])
    with pytest.raises(ValueError, match="needs the lists"):
        attention_backward(p, p.empty(16, 64), qkv, pattern(16, 1), without_lists)


@pytest.fixture
def hopper(runtime):
    if not can_run_hopper(runtime, "fast"):
        pytest.skip("needs Hopper's kernels")
    with forced(runtime, hopper=True):
        yield runtime


def test_the_gate_has_a_last_group_and_a_last_band_of_fewer_heads(hopper):
    launches = GROUPS.program(hopper, "fast").launches
    assert [x.arguments["heads"] for x in launches if x.name == "hopper_moba_forward"] == [2, 2, 1]
    assert [x.arguments["band"] for x in launches if "band" in x.arguments] == [3]


def hoppers_bytes(emulator, T, top_k, H=16):
    """The memory of the forward's partial results, and that of its output."""
    p = Program(emulator, "fast")
    pattern = Pattern(p.empty(1, T, dtype=INT32), p.empty(1, T, H, top_k, dtype=INT32), 128)
    with forced(emulator, hopper=True):
        y = attention_forward(p, p.empty(T, 3 * H * 128), pattern, Heads(128)).y
    (parts,) = {x.arguments["parts"] for x in p.launches if "parts" in x.arguments}
    return parts.buffer.nbytes, y.nbytes


def test_on_hopper_the_parts_of_a_long_row_take_half_the_outputs_memory(emulator):
    parts, output = hoppers_bytes(emulator, T=2**18, top_k=7)
    assert parts <= output / 2


def test_on_hopper_a_shorter_row_never_needs_more_memory_than_was_planned(emulator):
    sizes = [hoppers_bytes(emulator, T, top_k=3)[0] for T in range(2**14, 2**18, 2**13)]
    assert sizes == sorted(sizes)


def test_on_hopper_no_bit_depends_on_which_block_takes_a_job(hopper):
    def results(processors):
        with forced(hopper, True, processors):
            p = AttentionCase("jobs", B=1, T=300, chunk=70, top_k=2).program(hopper, "fast")
        run_poisoned(p)
        return [hopper.download(p.calls[i].results[x]) for i, x in ((1, "y"), (2, "out"))]

    for alone, shared in zip(results(1), results(5), strict=True):
        assert np.array_equal(alone, shared)
