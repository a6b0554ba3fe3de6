"""Which data a run trains on and scores, in which rows."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gradgate.data.rows.files import find_files, find_held_out, find_splits
from gradgate.data.tokens.tokenising import name_of
from gradgate.models import Source
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.engine import RunShapes
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.training.batches.corpus import Corpus
from gradgate.training.batches.example_set import ExampleSet
from gradgate.training.batches.overlap import new_documents, new_examples, new_rows
from gradgate.training.planning.capacity import Capacity
from gradgate.training.planning.reader import Reader, Stream
from gradgate.training.planning.sizing import with_enough_rows, with_small_steps, within_memory
from gradgate.training.settings import Settings


@dataclass(frozen=True)
class DataFlags:
    """The flags of `gradgate train` that choose the data, and how much of it is trained on.

    Two fields are no flags: whether the run has begun already, and the memory that it will have.
    """

    data: Sequence[Path] = ()
    eval_data: Sequence[Path] = ()
    chat_template: Path | None = None
    held_out_tokens: int | None = None
    epochs: float | None = None
    columns: str | None = None
    pack: bool | None = None
    pack_len: int | None = None
    eval_seq_len: int | None = None
    skip_bad_rows: bool = False
    continued: bool = False
    capacity: Capacity | None = None


@dataclass(frozen=True)
class RunData:
    """`companions` are the model's text files, such as its template, as the run will save them.

    `left_out` counts the held-out examples, documents and rows that are also trained on.
    `end_markers` are the tokens that end the replies that it trains.
    """

    training: Corpus | ExampleSet
    evaluation: ExampleSet | None
    companions: Mapping[str, str]
    left_out: int = 0
    end_markers: Sequence[int] = ()

    @cached_property
    def identity(self) -> Mapping[str, str | int | bool]:
        """Equal for two runs exactly when the same settings give them the same batches."""
        data, identity = self.training, dict[str, str | int | bool]()
        if isinstance(data, Corpus):
            for name, tokens in (("training", data.training), ("held-out", data.held_out)):
                identity[f"{name} tokens"] = tokens.size
                identity[f"digest of the {name} tokens"] = tokens.digest("<u4")
        else:
            packing = data.packed and (data.width == data.seq_len or data.width)
            identity |= _identity(data, "training") | {"packing": packing}
        return identity | (_identity(self.evaluation, "held-out") if self.evaluation else {})

    def without_padding(self) -> "RunData":
        data = self.training
        training = data if isinstance(data, Corpus) else replace(data, padded=False)
        evaluation = self.evaluation and replace(self.evaluation, padded=False)
        return replace(self, training=training, evaluation=evaluation)

    def shapes(self, settings: Settings) -> RunShapes:
        data, rows = self.training, settings.batch_size
        scored = self.evaluation.shapes(rows) if self.evaluation else {self.probe(settings).shape}
        if isinstance(data, ExampleSet):
            return RunShapes(data.shapes(rows), scored)
        trained = {data.largest_shape(settings)}
        return RunShapes(trained, scored, ignores_targets=False)

    @property
    def has_held_out(self) -> bool:
        data = self.training
        return bool(self.evaluation) or (isinstance(data, Corpus) and data.held_out.size > 1)

    def probe(self, settings: Settings) -> Batch:
        """A batch whose loss shows whether the weights still work."""
        data = self.training
        if self.has_held_out:
            return next(self.held_out_batches(settings))
        if isinstance(data, Corpus):
            return next(replace(data, held_out=data.training).held_out_batches(settings))
        return next(replace(data, examples=data.examples[:1]).each_once(1))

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
    if flags.held_out_tokens is not None and flags.eval_data:
        raise GradgateError("Give either --held-out-tokens or --eval-data, not both.")
    pack = flags.pack if flags.pack is not None or flags.pack_len is None else True
    reader = Reader(
        source,
        tokenizer,
        flags.chat_template,
        flags.columns,
        pack,
        flags.skip_bad_rows,
        checks_tokenizer=not flags.continued,
    )
    files, eval_files = _files(flags)
    settings = replace(defaults, **given)  # a bad one is refused before any long reading
    try:
        read = reader.read(files, given.get("seq_len"))
    except GradgateError as error:
        if not flags.continued:
            raise
        raise GradgateError(
            f"{error} If that changes the run's tokens, go on from its weights instead, by giving "
            "its folder to a new run as --model."
        ) from None

    if isinstance(read, Stream):
        if pack is not None:
            warnings.warn("Packing changes nothing, since the data is one stream.", stacklevel=2)
        tail = 0 if eval_files else flags.held_out_tokens
        corpus = Corpus.split(read.tokens, tail, reader.vocab_size, read.seq_len)
        held_out, left_out = new_documents(corpus.held_out, corpus.training, tokenizer)
        run = RunData(replace(corpus, held_out=held_out), None, source.companions, left_out)
        settings = replace(settings, seq_len=read.seq_len)
    else:
        if flags.held_out_tokens:
            raise GradgateError(
                f"--held-out-tokens cuts a stream of text, but {name_of(files)} holds separate "
                "examples; give --eval-data a file of others."
            )
        if "eval_every" in given and not eval_files:
            raise GradgateError("--eval-every needs --eval-data, since no example is held out.")
        data, settings = _sized(read, replace(flags, pack=pack), reader, settings, given)
        markers = reader.chat.end_markers if data.examples.has_conversation else ()
        run = RunData(data, None, reader.companions_after(data), end_markers=markers)
        settings = replace(settings, seq_len=data.seq_len, l2wrap=False)  # it would train padding

    if eval_files:
        run = _with_evaluation(run, eval_files, flags, reader, settings, given.get("seq_len"))
    return run, settings


def _files(flags: DataFlags) -> tuple[list[Path], list[Path]]:
    """The files to train on and those to score, by default a folder's validation split."""
    if flags.held_out_tokens is not None:
        return find_files(flags.data), []
    splits = find_splits(flags.data)
    return splits.train, find_held_out(flags.eval_data) or splits.validation


def _sized(
    data: ExampleSet, flags: DataFlags, reader: Reader, settings: Settings, given: Mapping[str, Any]
) -> tuple[ExampleSet, Settings]:
    """Choose each size that no flag gives, to suit the examples and the memory."""
    chooses_batch = given.keys().isdisjoint(("batch_size", "accumulation_steps"))
    if chooses_batch and not flags.pack:
        settings = with_small_steps(settings, len(data.examples))
    if "seq_len" not in given and (capacity := flags.capacity):

        def fits(length: int) -> bool:
            return capacity.trains(reader.config, (settings.batch_size, length))

        if chooses_batch and data.seq_len > reader.usual_length and not fits(data.seq_len):
            rows = settings.batch_size * settings.accumulation_steps
            settings = replace(settings, batch_size=1, accumulation_steps=rows)
        data = within_memory(data, reader.usual_length, fits)
    if flags.pack_len:
        data = replace(data, pack_len=flags.pack_len)
    elif data.packed and not flags.pack:
        data = with_enough_rows(data, settings.rows_per_step)
    return data, settings


def _with_evaluation(
    run: RunData,
    files: Sequence[Path],
    flags: DataFlags,
    reader: Reader,
    settings: Settings,
    given_seq_len: int | None,
) -> RunData:
    """The run with these files held out, less what it trains on. They may be of another kind."""
    training, seq_len = run.training, flags.eval_seq_len or given_seq_len
    trained = training.training if isinstance(training, Corpus) else training
    read = reader.read_held_out(files, seq_len)
    if isinstance(read, Stream):
        usual = settings.seq_len if isinstance(training, Corpus) else reader.usual_length
        tokens, left_out = new_documents(read.tokens, trained, reader.tokenizer)
        if left_out and tokens.size < 2:
            return _without_evaluation(run, files, flags, left_out)
        found = reader.as_examples(Stream(tokens, seq_len or usual, read.name))
        new = new_rows(found, trained)
    else:
        found, left_out = read, 0
        if not seq_len and (capacity := flags.capacity):
            B, T = training.largest_shape(settings)
            found = within_memory(
                found,
                reader.usual_length,
                lambda length: capacity.trains(
                    reader.config, (B, T), (settings.batch_size, length)
                ),
            )
        if isinstance(training, Corpus):
            found = replace(found, pack_len=settings.seq_len)
        else:
            found = replace(found, packed=training.packed, pack_len=training.width)
        new = new_examples(found, trained, reader.tokenizer)
    left_out += len(found.examples) - len(new)
    if not new:
        return _without_evaluation(run, files, flags, left_out)
    return replace(run, evaluation=replace(found, examples=new), left_out=left_out)


def _without_evaluation(
    run: RunData, files: Sequence[Path], flags: DataFlags, left_out: int
) -> RunData:
    """Refuse a new run whose held-out data is all trained on. A resumed one goes on unscored."""
    if flags.continued:
        return replace(run, left_out=left_out)
    raise GradgateError(
        f"All of {name_of(files)} is also trained on, so nothing is held out; give --eval-data "
        "other data."
    )


def _identity(data: ExampleSet, name: str) -> dict[str, str | int | bool]:
    return {
        f"{name} examples": len(data.examples),
        f"{name} tokens": data.trained,
        f"digest of the {name} tokens": data.examples.digest,
    }
