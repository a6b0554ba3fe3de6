"""Batching, windows and lack of memory change no sample's tokens."""

import gc
from dataclasses import replace

import numpy as np
import pytest

from gradgate.backends import Backend
from gradgate.generation.decoders import draw
from gradgate.generation.samples import Sample, sample_keys
from gradgate.generation.window import Window, window_for
from gradgate.gpu.engine import KernelEngine
from gradgate.inference import LazyModel
from gradgate.models import Source
from gradgate.oracle.decoder import OracleDecoder
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.errors import OutOfMemoryError
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.oracle.spec.sampling import STOPPED, Sampling
from tests.gradgate_.models import QWEN3, RWKV7, RWKVX, random_weights
from tests.gradgate_.scripted import watch

SPARSE = replace(RWKVX, chunk=4, top_k=1)
PENALIZED = Sampling(repetition_penalty=1.5, frequency_penalty=0.5)
PROMPTS = [[7], list(range(1, 38)), [3, 4, 5], [9, 8]]
each_family = pytest.mark.parametrize("config", [QWEN3, RWKV7, SPARSE], ids=["qwen3", "v7", "x"])


def model_of(config=QWEN3):
    source = Source(config, random_weights(config))
    model = LazyModel(source, lambda: Backend("strict"))
    model.engine = OracleEngine(config, source.weights, "strict")
    return model


def drawn(model, prompts, tokens=(11, 3, 9, 10), samples=1, size=None, window=None, **given):
    keys = enumerate(sample_keys(0, prompts, samples))
    all_of = [Sample(prompts[n // samples], key, tokens[n // samples], **given) for n, key in keys]
    for _ in draw(model, all_of, PENALIZED, window or Window(), size):
        pass
    return all_of


def ids_of(samples):
    return [sample.ids for sample in samples]


def computed(calls):
    return [len(piece.ids) for (pieces,) in calls for piece in pieces]


@each_family
def test_prompts_together_and_in_used_slots_get_the_samples_that_they_get_alone(config):
    model = model_of(config)
    alone = [
        drawn(model_of(config), [p], [n])[0] for p, n in zip(PROMPTS, (11, 3, 9, 10), strict=True)
    ]
    assert ids_of(drawn(model, PROMPTS, size=2)) == ids_of(drawn(model, PROMPTS)) == ids_of(alone)
    for sample in alone:
        row = sample.prompt + sample.ids
        whole = model.engine.logprobs(Batch.of(config.vocab_size, [row[:-1]], [row[1:]]))
        assert sample.logprobs == pytest.approx(whole[0, -len(sample.ids) :], abs=1e-9)


def test_a_key_depends_on_the_seed_the_prompt_and_the_index_alone():
    a, b, again = sample_keys(1, [[1], [2], [1]], 1)
    assert [a, again] == [*sample_keys(1, [[1]], 2)]
    assert [b] == [*sample_keys(1, [[2]], 1)]
    assert len({a, b, again, *sample_keys(2, [[1]], 1), *sample_keys(10**5000, [[1]], 1)}) == 5


@pytest.mark.parametrize("size", [1, 2, 8])
def test_a_prompts_samples_compute_it_once(monkeypatch, size):
    expected = drawn(model_of(), [PROMPTS[1], PROMPTS[2]] * 3, [2] * 6, size=1)
    calls = watch(monkeypatch, "_compute")
    found = drawn(model_of(), PROMPTS[1:3], (2, 2), samples=3, size=size)
    assert computed(calls) == [36, 2]
    assert ids_of(found) == ids_of(expected[::2] + expected[1::2])


def test_samples_are_taken_lazily():
    taken = []
    endless = (taken.append(n) or Sample([1], n, 2) for n in range(10**9))
    next(draw(model_of(), endless, Sampling(), Window(), 2))
    assert len(taken) <= 5


@pytest.mark.parametrize(
    ("config", "window", "starts"),
    [
        (QWEN3, Window(6), [0, 0, 0, 4, 4, 4, 4, 8, 8]),
        (QWEN3, Window(3), [1, 4, 4, 4, 7, 7, 7, 10, 10]),
        (SPARSE, Window(6, exact=True), [0, 0, 0, 1, 2, 3, 4, 5, 6]),
        (RWKV7, Window(1, exact=True), range(3, 12)),
    ],
)
def test_a_full_window_starts_from_its_later_half_unless_it_is_exact(config, window, starts):
    model = model_of(config)
    [sample] = drawn(model, [[1, 2, 3, 4]], [9], window=window)
    row = sample.prompt + sample.ids
    for step, start in enumerate(starts):
        seen = Batch.of(256, [row[start : 4 + step]])
        logits = model.engine.logits(seen)[0, -1]
        expected = logits[sample.ids[step]] - np.logaddexp.reduce(logits)
        assert sample.logprobs[step] == pytest.approx(expected, abs=1e-9)


def test_by_default_only_attention_has_a_window():
    def window(config, size=None):
        return window_for(Source(config, {}, seq_len=16), size)

    assert (window(RWKV7), window(RWKVX), window(QWEN3, 4)) == (Window(), Window(16), Window(4))
    assert window(RWKV7, 4) == window(RWKVX, 4) == Window(4, exact=True)


@pytest.fixture
def memory(monkeypatch):
    """Lets a decoder hold only so many tokens in all."""

    def limit(most):
        def guard(name, more):
            original = getattr(OracleDecoder, name)

            def guarded(decoder, *arguments):
                held = sum(len(decoder.ids(slot)) for slot in range(decoder.slots))
                if held + more(decoder, *arguments) > most:
                    raise OutOfMemoryError("No room.")
                return original(decoder, *arguments)

            monkeypatch.setattr(OracleDecoder, name, guarded)

        guard("feed", lambda _, tokens: sum(map(len, tokens.values())))
        guard("fork", lambda decoder, source, _: len(decoder.ids(source)))
        guard("sample", lambda _, most, __: sum(most.values()))

    return limit


@pytest.mark.parametrize("most", [40, 52, 90])
def test_samples_for_which_there_is_no_room_wait_and_go_on(memory, most):
    expected = drawn(model_of(), PROMPTS, samples=2)
    memory(most)
    assert ids_of(drawn(model_of(), PROMPTS, samples=2, size=5)) == ids_of(expected)


def test_a_sample_that_fits_only_without_the_spare_is_drawn(memory):
    expected = drawn(model_of(), PROMPTS[1:2], [3], samples=2)
    memory(40)
    assert ids_of(drawn(model_of(), PROMPTS[1:2], [3], samples=2, size=1)) == ids_of(expected)


def test_a_long_prompt_gets_the_memory_that_was_reserved_for_a_batch(emulator, monkeypatch):
    model, prompts = model_of(), [[1]] * 15 + [[1] * 200]
    model.engine = KernelEngine(emulator, QWEN3, model.source.weights, "strict")
    gc.collect()
    monkeypatch.setattr(emulator, "limit", emulator.allocated_bytes + 2_000_000)
    samples = [Sample(prompt, 0, 512) for prompt in prompts]
    every_token = np.full((1, QWEN3.vocab_size), STOPPED, np.uint8)
    for _ in draw(model, samples, Sampling(stops=every_token), Window(), 16):
        pass
    assert all(sample.stopped for sample in samples)


@pytest.mark.parametrize("most", [20, 38])
def test_a_sample_that_cannot_fit_alone_is_an_error(memory, most):
    memory(most)
    with pytest.raises(OutOfMemoryError, match=r"37 tokens .* smaller --window or fewer --tokens"):
        drawn(model := model_of(), PROMPTS)
    assert model.idle_decoder is None


def test_a_decoder_has_only_the_slots_that_are_needed_and_fit_and_is_kept(monkeypatch):
    model, asked = model_of(), []
    make = model.engine.decoder

    def decoder(slots):
        asked.append(slots)
        if slots > 2:
            raise OutOfMemoryError("No room.")
        return make(slots)

    monkeypatch.setattr(model.engine, "decoder", decoder)
    found = [ids_of(drawn(model, PROMPTS[:count], [2] * 4)) for count in (1, 4, 4, 2)]
    assert asked == [1, 4, 2]
    assert found == [found[1][:count] for count in (1, 4, 4, 2)]


@each_family
def test_a_history_is_computed_again_only_if_it_or_the_weights_change(monkeypatch, config):
    model, calls = model_of(config), watch(monkeypatch, "_compute")

    def cost(prompt):
        calls.clear()
        [found] = drawn(model, [prompt], [3], history=len(prompt) - 2)
        tokens = sum(computed(calls))
        kept, model.idle_decoder = model.idle_decoder, None
        assert found.logprobs == pytest.approx(drawn(model, [prompt], [3])[0].logprobs, abs=1e-9)
        model.idle_decoder = kept
        return tokens

    first = list(range(1, 13))
    second = [*first[:-2], 20, 21, 22, 23, 24]
    assert [cost(first), cost(first), cost(second), cost(second[1:])] == [11, 2, 5, 13]
    model.engine.step([Batch.of(256, [[1, 2]], [[2, 3]])], AdamW(0.01))
    assert cost(second[1:]) == 13


def test_the_reader_may_end_a_sample_early_or_keep_it_going():
    stops = np.full((1, QWEN3.vocab_size), 255, np.uint8)  # every token
    samples, ended = [Sample([1], key, 30) for key in range(3)], []

    def read(sample):
        sample.stopped = False
        if len(sample.ids) >= 3:
            sample.stop_after(3)
            ended.append(sample)

    for how in (Sampling(stops=stops), Sampling()):
        for _ in draw(
            model_of(), [replace(x, ids=[], logprobs=[]) for x in samples], how, Window(), 2, read
        ):
            pass
    assert len(ended) == 6
    assert sorted(ids_of(ended[:3])) == sorted(ids_of(ended[3:]))
