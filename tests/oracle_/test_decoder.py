"""The `cpu` back end's decoder, held to one pass over the whole sequence."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.oracle import decoder as decoding
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.ops.hooks import substituted
from gradgate.oracle.ops.linear import matmul
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.errors import GradgateError, OutOfMemoryError
from gradgate.oracle.spec.families import TRANSFORMERS
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.oracle.spec.rope import Rope
from gradgate.oracle.spec.sampling import STOPPED, Sampling
from gradgate.parity.samples import as_family
from tests.oracle_.samples import (
    CONFIG,
    QWEN3,
    error,
    packed,
    random_batch,
    random_weights,
    watched_matmuls,
)

V = CONFIG.vocab_size
RWKV7 = replace(CONFIG, attention_blocks=0)
LONGROPE = Rope(
    kind="longrope", original_length=10, short_factors=(1, 2, 1, 3), long_factors=(4, 5, 7, 9)
)
MODELS = {family: as_family(QWEN3, family) for family in TRANSFORMERS} | {
    "window": as_family(QWEN3, "mistral", window=4),
    "window-of-1": as_family(QWEN3, "mistral", window=1),
    "longrope": as_family(QWEN3, "phi3", rope=LONGROPE),
    "qlora": replace(QWEN3, lora=Lora(3, 2), quantize="nf4-double"),
    "token-rows": as_family(QWEN3, "llama", tied=True, lora=Lora(3, 2, tokens=tuple(range(9)))),
    "rwkv7": RWKV7,
    "rwkv7-state": replace(RWKV7, train_only="state"),
    "rwkvx-dense": replace(CONFIG, top_k=0),
    "moba": CONFIG,
    "moba-top-2": replace(CONFIG, top_k=2),
}
every_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(autouse=True)
def short_passes(monkeypatch):
    monkeypatch.setattr(decoding, "PASS_TOKENS", 5)


@pytest.fixture
def engine(rng, name):
    return OracleEngine(MODELS[name], random_weights(rng, MODELS[name]), "strict")


@pytest.fixture
def tokens(rng):
    return lambda count: rng.integers(V, size=count).tolist()


def check_steps(engine, decoder, slots, steps=1):
    """Sample in these slots, and hold each step's logits and log-probability to a whole pass."""
    for _ in range(steps):
        expected = [engine.logits(Batch.of(V, [decoder.ids(slot)]))[0, -1] for slot in slots]
        sampled = decoder.sample(dict.fromkeys(slots, 1))
        for slot, logits, wanted in zip(slots, decoder.logits(), expected, strict=True):
            assert error(logits, wanted) < 1e-10
            [token], [logprob], _ = sampled[slot]
            assert logprob == pytest.approx(wanted[token] - np.logaddexp.reduce(wanted))


def cached_bytes(decoder):
    return sum(x.nbytes for arrays in decoder._caches[0].values() for x in arrays)


@every_model
def test_rows_of_any_lengths_equal_whole_passes(engine, tokens):
    decoder = engine.decoder(4)
    decoder.feed({3: tokens(1), 0: tokens(7), 2: tokens(18)})
    check_steps(engine, decoder, [3, 0, 2], steps=12)


@every_model
def test_a_sequence_goes_on_with_more_tokens(engine, tokens):
    decoder = engine.decoder(1)
    for count in (2, 1, 9, 3):
        decoder.feed({0: tokens(count)})
        check_steps(engine, decoder, [0])


@every_model
def test_a_fork_and_its_source_go_their_own_ways(engine, tokens):
    decoder = engine.decoder(2)
    decoder.feed({0: tokens(7), 1: tokens(4)})
    decoder.fork(0, 1)
    decoder.feed({1: tokens(2)})
    check_steps(engine, decoder, [0], steps=2)
    decoder.clear(0)
    check_steps(engine, decoder, [1], steps=2)


@every_model
def test_a_cleared_slot_keeps_nothing(engine, tokens):
    decoder = engine.decoder(2)
    decoder.feed({0: tokens(9), 1: tokens(3)})
    decoder.clear(0)
    decoder.feed({0: tokens(1)})
    check_steps(engine, decoder, [1, 0], steps=2)


@every_model
def test_fast_stays_in_float32(rng, name, tokens):
    decoder = OracleEngine(MODELS[name], random_weights(rng, MODELS[name]), "fast").decoder(2)
    dtypes = set()
    with watched_matmuls(lambda x: dtypes.add(x.dtype)):
        decoder.feed({0: tokens(8), 1: tokens(1)})
        decoder.sample({0: 1, 1: 1})
    assert dtypes == {np.dtype(np.float32)}


@pytest.mark.parametrize("name", ["rwkv7", "window"])
def test_states_and_windows_do_not_grow(engine, tokens):
    decoder, sizes = engine.decoder(1), []
    for count in (6, 40):
        decoder.feed({0: tokens(count)})
        decoder.sample({0: 1})
        sizes.append(cached_bytes(decoder))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("name", ["rwkv7"])
def test_the_rows_of_a_step_share_their_matmuls(engine, tokens):
    decoder, counts = engine.decoder(3), []
    decoder.feed({slot: tokens(slot + 1) for slot in range(3)})
    for slots in ([0], [0, 1, 2]):
        with watched_matmuls((seen := []).append):
            decoder.sample(dict.fromkeys(slots, 1))
        counts.append(len(seen))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("name", ["token-rows", "rwkv7"])
def test_a_decoder_follows_updates_and_restores(engine, rng, tokens):
    decoder, saved = engine.decoder(1), (engine.weights(), engine.optimizer_state())
    batch = random_batch(rng, packed([9]))
    for change in (lambda: engine.step([batch], AdamW(lr=0.1)), lambda: engine.restore(*saved)):
        change()
        decoder.clear(0)
        decoder.feed({0: tokens(4)})
        check_steps(engine, decoder, [0])


@pytest.mark.parametrize("name", ["qwen3"])
def test_penalties_and_stops_follow_the_drawn_tokens(engine):
    stops = np.repeat([*range(1, V), STOPPED], V).reshape(V, V).astype(np.uint8)  # after V tokens
    decoder = engine.decoder(1)
    decoder.use(Sampling(temperature=0, presence_penalty=1e3, stops=stops))
    decoder.feed({0: [1]})
    decoder.begin(0, key=0, prompt=[1])
    while not decoder.sample({0: V})[0].stopped:
        pass
    assert sorted(decoder.ids(0)[1:]) == list(range(V))


@pytest.mark.parametrize("name", ["moba"])
def test_a_call_that_runs_out_of_memory_changes_nothing(engine, tokens):
    def fails_in_the_channel_mix(a, b):
        if b.shape[-1] == CONFIG.ffn_width:
            raise MemoryError
        return a @ b

    decoder = engine.decoder(1)
    decoder.feed({0: tokens(4)})
    for call in (lambda: decoder.feed({0: tokens(3)}), lambda: decoder.sample({0: 1})):
        with substituted({matmul: fails_in_the_channel_mix}), pytest.raises(OutOfMemoryError):
            call()
    assert len(decoder.ids(0)) == 4
    check_steps(engine, decoder, [0])


@pytest.mark.parametrize("name", ["qwen3"])
@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, V], "23, outside the vocabulary"),
        ([-1], "-1, outside the vocabulary"),
        ([1.5], "must hold integers"),
    ],
)
def test_a_refused_feed_changes_nothing(engine, ids, message):
    decoder = engine.decoder(2)
    decoder.feed({0: [7, 8]})
    with pytest.raises(GradgateError, match=message):
        decoder.feed({0: [3], 1: ids})
    assert decoder.ids(0) == [7, 8]
    check_steps(engine, decoder, [0])


@pytest.mark.parametrize("name", ["qwen3"])
def test_a_decoder_needs_a_slot_and_a_token(engine):
    with pytest.raises(GradgateError, match="number of slots must be"):
        engine.decoder(0)
    with pytest.raises(GradgateError, match="must be fed a token"):
        engine.decoder(1).sample({0: 1})
