"""From prompts of any kind to their completions."""

import secrets
from collections import abc
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, Self

from gradgate.formats.huggingface.tokenizer_config import stop_ids
from gradgate.generation.decoders import draw
from gradgate.generation.defaults import with_defaults
from gradgate.generation.prompts import Encoder, Prompt, listed
from gradgate.generation.reading import Completion, Reader
from gradgate.generation.samples import Sample, sample_keys
from gradgate.generation.stops import Stops, stop_automaton
from gradgate.generation.window import window_for
from gradgate.inference import LazyModel
from gradgate.options.inference import REPLY_TOKENS, TEXT_TOKENS, GenerateOptions
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.sampling import Sampling
from gradgate.terminal import note


class Stream:
    """An iterator of a sample's text as it is drawn. `completion` is None until it has ended."""

    def __init__(self, pieces: abc.Generator[str | Completion, None, None]) -> None:
        self.completion: Completion | None = None
        self._pieces = pieces

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while isinstance(piece := next(self._pieces), Completion):
            self.completion = piece
        return piece

    def close(self) -> None:
        """End it early, and give its cache back to the model."""
        self._pieces.close()


class Generator:
    """Encodes prompts and samples what follows them. The weights are loaded for the first token.

    `options` are the given ones, with the model's defaults.
    """

    def __init__(self, model: LazyModel, options: GenerateOptions) -> None:
        self.model, self.encoder = model, Encoder(model, options)
        self.options = with_defaults(options, model.source.model_files)
        self.window = window_for(model.source, options.window)
        size = model.source.config.vocab_size
        if outside := [token for token in options.stop_ids or () if token >= size]:
            raise GradgateError(
                f"--stop-ids has {outside[0]}, but the model's tokens are 0 to {size - 1}."
            )
        if options.stop:
            _ = self.encoder.tokenizer  # which says why, if there is none

    def complete(self, prompts: Any) -> list[Completion]:
        """Sample each prompt's completions, in order. A bad prompt is refused before any."""
        given = listed(prompts)
        found: dict[int, Completion] = {}
        encoded = [self.encoder.encode(prompt, marks_history=len(given) == 1) for prompt in given]
        self.complete_each(encoded, found.__setitem__)
        return [found[number] for number in range(len(found))]

    def complete_each(
        self,
        prompts: Sequence[Prompt],
        take: Callable[[int, Completion], None],
        skipped: Container[int] = (),
    ) -> None:
        """Pass `take` each completion when it ends, with its number, while the device works.

        Samples are numbered in the order of their prompts. The `skipped` change no others.
        """
        readers: dict[Sample, tuple[int, Reader]] = {}

        def samples() -> Iterator[Sample]:
            for number, sample, reader in self._samples(prompts, skipped):
                readers[sample] = number, reader
                yield sample

        def read(sample: Sample) -> None:
            number, reader = readers[sample]
            reader.read()
            if not sample.left:
                del readers[sample]
                take(number, reader.completion)

        if prompts:
            sampling, rows = self._sampling(prompts), self.options.batch_size
            for _ in draw(self.model, samples(), sampling, self.window, rows, read):
                pass

    def stream(self, prompt: Prompt) -> abc.Generator[str | Completion, None, None]:
        """Yield the text of the prompt's first sample as it is drawn, and then its completion."""
        _, sample, reader = next(self._samples([prompt]))
        how, shown = (self._sampling([prompt]), self.window), 0
        rounds = draw(self.model, [sample], *how, read=lambda _: reader.read(), streams=True)
        with closing(rounds):
            for _ in rounds:
                yield from filter(None, reader.pieces[shown:])
                shown = len(reader.pieces)
        yield reader.completion

    def _samples(
        self, prompts: Sequence[Prompt], skipped: Container[int] = ()
    ) -> Iterator[tuple[int, Sample, Reader]]:
        options, encoder = self.options, self.encoder
        if any(len(prompt.ids) > self.window.size for prompt in prompts):
            whose = "a" if prompts[1:] else "the"
            note(
                f"The model sees only the last {self.window.size} of {whose} prompt's tokens; see "
                "--window."
            )
        tokenizer = encoder.tokenizer if encoder.has_text else None
        seed = secrets.randbits(63) if options.seed is None else options.seed
        for number, key in enumerate(sample_keys(seed, (x.ids for x in prompts), options.samples)):
            if number not in skipped:
                ids, is_chat, history = prompts[number // options.samples]
                tokens = options.tokens or (REPLY_TOKENS if is_chat else TEXT_TOKENS)
                sample = Sample(list(ids), key, tokens, history)
                stops = self._reply_stops if is_chat else self._text_stops
                yield number, sample, Reader(sample, tokenizer, stops, is_chat)

    def _sampling(self, prompts: Sequence[Prompt]) -> Sampling:
        """How the device samples. With both texts and chats, it knows only a text's stops."""
        options, encoder = self.options, self.encoder
        tokenizer = encoder.tokenizer if encoder.has_text else None
        stops = self._reply_stops if all(x.is_chat for x in prompts) else self._text_stops
        spelling = tokenizer if stops.texts or stops.ends else None
        return Sampling(
            options.temperature or 0.0,
            options.sample_top_k or 0,
            options.top_p or 1.0,
            options.min_p or 0.0,
            options.repetition_penalty or 1.0,
            options.presence_penalty or 0.0,
            options.frequency_penalty or 0.0,
            tokenizer.vocab_size if tokenizer else 0,
            stop_automaton(stops, spelling, self.model.source.config.vocab_size),
        )

    @cached_property
    def _text_stops(self) -> Stops:
        encoder, files = self.encoder, self.model.source.model_files
        own = encoder.tokenizer.stop_ids if encoder.has_text else stop_ids(files)
        return Stops(frozenset((*own, *(self.options.stop_ids or ()))), self.options.stop or ())

    @cached_property
    def _reply_stops(self) -> Stops:
        chat, stops = self.encoder.chat, self._text_stops
        ends = tuple(filter(None, chat.stop_texts))
        return Stops(stops.ids | chat.stop_ids, stops.texts, ends, chat.reply_tags)
