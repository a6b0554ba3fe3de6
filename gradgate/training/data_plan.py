"""Which data a run trains on and scores, in which rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradgate.sources import Source
from gradgate.tokenizer import Tokenizer
from gradgate.training.corpus import Corpus, read_tokens
from gradgate.training.example_set import ExampleSet
from gradgate.training.reader import Reader
from gradgate.training.settings import Settings
from gradgate.training.templates import companions_after
from oracle.spec.batch import Batch
from oracle.spec.engine import RunShapes
from oracle.spec.errors import GradgateError


@dataclass(frozen=True)
class DataFlags:
    """Those that choose the data, and how much of it is trained on."""

    data: Path | None = None
    eval_data: Path | None = None
    chat_template: Path | None = None
    held_out_tokens: int | None = None
    epochs: float | None = None


@dataclass(frozen=True)
class RunData:
    """`companions` are the source's, as they should be once it has been trained on this."""

    training: Corpus | ExampleSet
    evaluation: ExampleSet | None
    companions: Mapping[str, str]

    def without_padding(self) -> "RunData":
        data = self.training
        training = data if isinstance(data, Corpus) else replace(data, padded=False)
        evaluation = self.evaluation and replace(self.evaluation, padded=False)
        return replace(self, training=training, evaluation=evaluation)

    def shapes(self, settings: Settings) -> RunShapes:
        data, rows = self.training, settings.batch_size
        scored = self.evaluation.shapes(rows) if self.evaluation else set()
        if isinstance(data, ExampleSet):
            return RunShapes(data.shapes(rows), scored)
        trained = {data.largest_shape(settings)}
        return RunShapes(trained, trained if data.held_out.size else scored, ignores_targets=False)

    def held_out_batches(self, settings: Settings) -> Iterator[Batch]:
        if self.evaluation:
            yield from self.evaluation.each_once(settings.batch_size)
        elif isinstance(self.training, Corpus):
            yield from self.training.held_out_batches(settings)


def plan_data(
    flags: DataFlags,
    source: Source,
    tokenizer: Tokenizer,
    defaults: Settings,
    given: Mapping[str, Any],
) -> tuple[RunData, Settings]:
    """The settings are the `given` ones, over defaults that suit the model and the data."""
    if flags.held_out_tokens is not None and flags.eval_data is not None:
        raise GradgateError("Give either --held-out-tokens or --eval-data, not both.")
    reader = Reader(source, tokenizer, flags.data, flags.chat_template)
    data, settings = _training_data(flags, reader, defaults, given)
    evaluation = reader.examples(flags.eval_data, settings.seq_len) if flags.eval_data else None
    companions = source.companions
    if flags.data and isinstance(data, ExampleSet):
        companions = companions_after(source, reader.chat, flags.data, flags.chat_template)
    return RunData(data, evaluation, companions), settings


def _training_data(
    flags: DataFlags, reader: Reader, defaults: Settings, given: Mapping[str, Any]
) -> tuple[Corpus | ExampleSet, Settings]:
    settings = replace(defaults, **{"seq_len": reader.seq_len, **given})
    if flags.data is None or reader.is_stream:
        tokens = read_tokens(flags.data, reader.tokenizer)
        tail = 0 if flags.eval_data else flags.held_out_tokens
        return Corpus.split(tokens, tail, reader.vocab_size, settings.seq_len), settings

    if flags.held_out_tokens:
        raise GradgateError(
            f"--held-out-tokens cuts a stream of text, but {flags.data} holds separate examples; "
            "give --eval-data a file of others."
        )
    if "eval_every" in given and not flags.eval_data:
        raise GradgateError("--eval-every needs --eval-data, since no example is held out.")
    settings = replace(settings, l2wrap=False)  # it would also train the padding
    return reader.examples(flags.data, settings.seq_len), settings
