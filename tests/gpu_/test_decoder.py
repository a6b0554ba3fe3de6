"""The decoder on the kernels, against one pass of the oracle over each sequence."""

import gc
from dataclasses import replace

import numpy as np
import pytest

from gradgate.gpu.decoding import pages, shapes
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.ops.cached_attention import PAGE
from gradgate.gpu.sources import KERNELS, waiting_kernels
from gradgate.gpu.tensor import FLOAT32
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.decoder import Piece
from gradgate.oracle.spec.errors import GradgateError, OutOfMemoryError
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.oracle.spec.sampling import STOPPED, Sampling
from gradgate.parity.gate.cases import LLAMA, PACKED, RWKV7, RWKV_LORA, SMALL
from gradgate.parity.gate.cases.decode import DecodeCase
from gradgate.parity.gate.cases.whole_models import QWEN3_5, as_family
from gradgate.parity.samples import random_weights

TINY = replace(LLAMA, layers=1, heads=2, kv_heads=1)
WINDOWED = as_family(TINY, "mistral", window=4)
MODELS = {"dense": TINY, "window": WINDOWED, "rwkv7": RWKV7, "rwkvx": SMALL, "delta": QWEN3_5}
V = TINY.vocab_size


class Both:
    """A decoder in `strict`, and the oracle on the same weights."""

    def __init__(self, runtime, config, slots):
        self.rng = np.random.default_rng(0)
        weights = random_weights(self.rng, config)
        self.engine = KernelEngine(runtime, config, weights, "strict")
        self.oracle, self.decoder = (
            OracleEngine(config, weights, "strict"),
            self.engine.decoder(slots),
        )

    def feed(self, lengths):
        self.decoder.feed({slot: self.rng.integers(V, size=n) for slot, n in lengths.items()})

    def sample(self, most):
        """Samples, and holds each log-probability to the oracle's."""
        for slot in most:
            self.decoder.begin(slot, slot, [])
        sampled = self.decoder.sample(most)
        for slot, (ids, logprobs, _) in sampled.items():
            whole = self.decoder.ids(slot)
            expected = self.oracle.logprobs(Batch.of(V, [whole[:-1]], [whole[1:]]))[0, -len(ids) :]
            assert np.abs(logprobs - expected).max() < 1e-3
        return sampled


@pytest.mark.parametrize("model", MODELS)
def test_prompts_of_1_and_37_tokens_get_the_same_replies_together_and_alone(runtime, model):
    both = Both(runtime, MODELS[model], slots=2)
    decoder = both.decoder
    decoder.use(Sampling(temperature=0))
    both.feed({0: 1, 1: 37})
    prompts = [list(decoder.ids(slot)) for slot in (0, 1)]
    together = both.sample({0: 3, 1: 3})
    for slot, prompt in enumerate(prompts):  # each in the slot that the other has used
        decoder.clear(1 - slot)
        decoder.feed({1 - slot: prompt})
        assert both.sample({1 - slot: 3})[1 - slot].ids == together[slot].ids


@pytest.mark.parametrize("model", MODELS)
def test_long_pieces_are_cut_and_go_on_from_the_cache(runtime, monkeypatch, model):
    monkeypatch.setattr(shapes, "PASS_TOKENS", 16)
    both = Both(runtime, MODELS[model], slots=1)
    both.feed({0: 19})
    both.feed({0: 18})
    both.sample({0: 1})


def test_forks_share_full_pages_and_outlive_their_source(runtime):
    both = Both(runtime, TINY, slots=3)
    both.feed({0: PAGE + 1})
    both.decoder.fork(0, 1)
    both.feed({0: 3})
    both.decoder.fork(0, 2)
    assert sorted(filter(None, both.decoder._pools[0]._users)) == [1, 1, 3]
    both.decoder.clear(0)
    both.feed({0: PAGE + 2})
    both.sample({0: 2, 1: 2, 2: 2})


def test_a_window_keeps_only_its_own_pages(runtime):
    both = Both(runtime, WINDOWED, slots=1)
    users = both.decoder._pools[4]._users
    both.feed({0: 3 * PAGE - 1})
    assert sum(users) == 1
    both.sample({0: 6})
    both.sample({0: 1})
    assert sum(users) == 1


def test_a_cache_grows_and_keeps_what_it_has(runtime, monkeypatch):
    monkeypatch.setattr(pages, "FEWEST_PAGES", 1)
    both = Both(runtime, TINY, slots=2)
    both.feed({0: PAGE - 1})
    both.sample({0: 1})
    both.feed({1: 2})
    both.sample({0: 3, 1: 1})


def test_a_cache_that_cannot_fit_is_refused_and_loses_nothing(runtime, monkeypatch):
    both = Both(runtime, TINY, slots=2)
    both.feed({0: 5})
    both.sample({0: 1})
    gc.collect()
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "limit", runtime.allocated_bytes + 1000)
        with pytest.raises(OutOfMemoryError, match="The key/value cache would take"):
            both.feed({1: 100 * PAGE})
        with pytest.raises(OutOfMemoryError):
            both.feed({0: 3, 1: 100 * PAGE})
    assert [len(both.decoder.ids(slot)) for slot in (0, 1)] == [6, 0]
    both.sample({0: 2})


def pool_in(runtime, monkeypatch, room):
    """A pool of two layers and two slots, on a device with room for so many pages of 2 KiB."""
    layer = (256,), FLOAT32
    pool = pages.PagePool(runtime, 0, {"a": layer, "b": layer}, 2, lambda: None)
    gc.collect()
    monkeypatch.setattr(runtime, "limit", runtime.allocated_bytes + room * 2048)
    return pool


def test_reserving_again_leaves_the_passes_their_share(runtime, monkeypatch):
    pool = pool_in(runtime, monkeypatch, 100)
    for _ in range(3):
        pool.reserve(1000 * PAGE, PAGE)
        assert len(pool._users) == 80


def test_a_pool_grows_only_as_far_as_it_can_move_a_layer(runtime, monkeypatch):
    pool = pool_in(runtime, monkeypatch, 100)
    pool.reserve(58 * PAGE, PAGE)
    pool.hold([pages.Span(0, 0, 31 * PAGE), pages.Span(1, 0, 31 * PAGE)])
    assert len(pool._users) == 70


def test_a_table_that_cannot_widen_loses_no_page(runtime, monkeypatch):
    pool = pool_in(runtime, monkeypatch, 50)
    pool.reserve(1000 * PAGE, PAGE)
    monkeypatch.setattr(runtime, "limit", runtime.allocated_bytes)
    with pytest.raises(OutOfMemoryError):
        pool.hold([pages.Span(0, 0, (pages.FEWEST_PAGES + 1) * PAGE)])
    assert not any(pool._users)


def test_only_an_empty_decoder_gives_its_pages_back(runtime):
    both = Both(runtime, TINY, slots=1)
    both.decoder.reserve(100 * PAGE, PAGE)
    both.feed({0: 3})
    both.decoder.shrink()
    both.sample({0: 1})
    both.decoder.clear(0)
    before, cache = runtime.allocated_bytes, 100 * both.decoder._pools[0]._page_bytes
    both.decoder.shrink()
    assert runtime.allocated_bytes <= before - cache
    both.feed({0: 3})
    both.sample({0: 1})
    assert both.decoder._pools[0]._users == [1]


def test_a_refused_feed_leaves_the_sequence_as_it_was(runtime):
    both = Both(runtime, TINY, slots=1)
    with pytest.raises(GradgateError, match="must be fed"):
        both.decoder.sample({0: 1})
    both.feed({0: 2})
    with pytest.raises(GradgateError, match="vocabulary"):
        both.decoder.feed({0: [1, V]})
    both.sample({0: 1})


def test_a_row_that_stops_takes_no_more_steps(runtime):
    both, stops = Both(runtime, RWKV7, slots=2), np.repeat([[1], [STOPPED]], V, 1).astype(np.uint8)
    both.decoder.use(Sampling(stops=stops))
    both.feed({0: 3, 1: 1})
    sampled = both.sample({0: 4, 1: 1})
    assert [(len(x.ids), x.stopped) for x in sampled.values()] == [(2, True), (1, False)]
    both.sample({0: 1})  # from the state at the stop


@pytest.mark.parametrize(
    "config", [replace(TINY, lora=Lora(8, tokens=(3, 74))), replace(RWKV7, lora=RWKV_LORA)]
)
def test_a_decoder_samples_from_the_weights_of_the_latest_update(runtime, config):
    both = Both(runtime, config, slots=1)
    for _ in range(2):
        both.decoder.clear(0)
        both.decoder.feed({0: [74, 5, 3]})
        both.sample({0: 1})
        both.engine.step([Batch.of(V, [[74, 5, 3]], [[5, 3, 74]])], AdamW(lr=0.05))
        both.oracle.restore(both.engine.weights(), both.engine.optimizer_state())


def test_logits_that_are_not_finite_are_an_error(runtime, rng):
    weights = random_weights(rng, RWKV7)
    weights["head.weight"][7] = np.nan
    decoder = KernelEngine(runtime, RWKV7, weights, "strict").decoder(1)
    decoder.feed({0: [1]})
    with pytest.raises(GradgateError, match="not finite"):
        decoder.sample({0: 3})


@pytest.mark.parametrize(
    ("config", "precision"),
    [
        (PACKED, "fast"),
        (replace(PACKED, quantize=None, width=128, ffn_width=128), "fp8"),
        (replace(TINY, lora=Lora(8, targets=("q", "v"))), "fast"),
    ],
)
def test_quantised_weights_and_adapters_on_some_linears(runtime, config, precision):
    if precision == "fp8" and not runtime.has_fp8:
        pytest.skip("needs FP8")
    assert DecodeCase("held", config, (3,)).run(runtime, precision).failures == []


def test_every_token_of_every_piece_is_in_one_pass_and_in_order(rng):
    lengths = [*rng.integers(1, 300, size=60), 1225, 9000]
    pieces = [Piece(slot, slot % 2, list(range(n)), n) for slot, n in enumerate(lengths)]
    taken = {piece.slot: [] for piece in pieces}
    for B, T, own in shapes.passes(pieces, len(pieces), False, lambda piece: piece.start > 0):
        assert len(own) <= B and B * T <= shapes.PASS_TOKENS
        for slot, start, ids, _ in own:
            assert len(ids) <= T and start == slot % 2 + len(taken[slot])
            taken[slot] += ids
    assert list(taken.values()) == [piece.ids for piece in pieces]


def test_no_kernel_that_writes_weights_lets_the_next_start_early():
    """A thin matmul reads its matrix before it waits."""
    waiting = {file.stem for file in KERNELS.glob("*.cu") if waiting_kernels(file.stem)}
    assert "thin_matmul" in waiting
    assert not waiting & {"nf4", "fp8", "pad", "adamw", "muon"}
