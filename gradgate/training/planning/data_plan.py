"""Which data a run trains on and scores, in which rows."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gradgate.data.tokens.examples import Examples
from gradgate.data.tokens.tokenising import name_of
from gradgate.models import Source
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.engine import RunShapes
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.training.batches.corpus import Corpus
from gradgate.training.batches.example_set import ExampleSet
from gradgate.training.batches.mixing import MixedCorpus, MixedExamples
from gradgate.training.batches.overlap import new_documents, new_examples, new_rows
from gradgate.training.config import TrainConfig
from gradgate.training.planning.capacity import Capacity
from gradgate.training.planning.reader import Reader, Stream
from gradgate.training.planning.sizing import with_enough_rows, with_small_steps, within_memory
from gradgate.training.planning.sources import (
    corpus_of,
    examples_of,
    find_sources,
    naming_eval_seq_len,
)
from gradgate.training.settings import Settings


@dataclass(frozen=True)
class RunData:
    """The data that a run trains on and scores.

    `model_files` are the tokenizer and config files, such as the template, as the run saves them.
    `left_out` counts the held-out examples, documents and rows that are also trained on.
    `end_markers` are the tokens that end the replies that it trains.
    """

    training: Corpus | ExampleSet
    evaluation: ExampleSet | None
    model_files: Mapping[str, str]
    left_out: int = 0
    end_markers: Sequence[int] = ()

    @cached_property
    def identity(self) -> Mapping[str, str | int | bool]:
        """Digests and sizes that are equal exactly when the same settings give the same batches."""
        data, identity = self.training, dict[str, str | int | bool]()
        if isinstance(data, Corpus):
            for name, tokens in (("training", data.training), ("held-out", data.held_out)):
                identity[f"{name} tokens"] = tokens.size
                identity[f"digest of the {name} tokens"] = tokens.digest("<u4")
        else:
            packing = data.packed and (data.width == data.seq_len or data.width)
            identity |= _identity(data, "training") | {"packing": packing}
        if isinstance(data, MixedCorpus | MixedExamples):  # a resume passes over keys that are new
            key = "digest of the training tokens"
            mixed = f"{identity[key]} {data.mix.sizes} {data.mix.quotas}"
            identity[key] = hashlib.sha256(mixed.encode()).hexdigest()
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
        first = data.parts[0] if isinstance(data, MixedExamples) else data
        return next(replace(first, examples=first.examples[:1]).each_once(1))

    def held_out_batches(self, settings: Settings) -> Iterator[Batch]:
        if self.evaluation:
            yield from self.evaluation.each_once(settings.batch_size)
        elif isinstance(self.training, Corpus):
            yield from self.training.held_out_batches(settings)


def plan_data(
    options: TrainConfig,
    source: Source,
    tokenizer: Tokenizer,
    defaults: Settings,
    capacity: Capacity | None = None,
    resumed: bool = False,
) -> tuple[RunData, Settings]:
    """Read the data, and choose each size that the options leave open to suit it."""
    pack = options.pack if options.pack is not None or options.pack_len is None else True
    reader = Reader(
        source,
        tokenizer,
        options.chat_template,
        options.columns,
        pack,
        options.skip_bad_rows,
        checks_tokenizer=not resumed,
        system=options.system,
    )
    sources, eval_files = find_sources(options)
    name = name_of([path for files in sources for path in files])
    settings = defaults.overridden_by(options)  # a bad one is refused before any long reading
    try:
        read = reader.read_sources(sources, options.seq_len)
    except GradgateError as error:
        if not resumed:
            raise
        raise GradgateError(
            f"{error} If that changes the run's tokens, go on from its weights instead, by giving "
            "its folder to a new run as --model."
        ) from None

    scored: Stream | ExampleSet | None = None
    if streams := [each for each in read if isinstance(each, Stream)]:
        if pack is not None:
            warnings.warn("Packing changes nothing, since the data is one stream.", stacklevel=2)
        corpus = corpus_of(streams, options, reader.vocab_size, bool(eval_files))
        held_out, left_out = new_documents(corpus.held_out, corpus.training, tokenizer)
        run = RunData(replace(corpus, held_out=held_out), None, source.model_files, left_out)
        settings = replace(settings, seq_len=streams[0].seq_len)
    else:
        if options.held_out_tokens:
            raise GradgateError(
                f"--held-out-tokens cuts a stream of text, but {name} holds separate examples; "
                "give --eval-data a file of others, or --held-out a fraction."
            )
        if options.eval_every and not (eval_files or options.held_out or options.sample_prompts):
            raise GradgateError(
                "--eval-every needs --eval-data or --held-out, since no example is held out."
            )
        examples = [each for each in read if isinstance(each, Examples)]
        data, scored = examples_of(examples, name, options, reader)
        data, settings = _sized(data, replace(options, pack=pack), reader, settings, capacity)
        markers = reader.chat.end_markers if data.examples.has_conversation else ()
        run = RunData(data, None, reader.model_files_after(data), end_markers=markers)
        settings = replace(settings, seq_len=data.seq_len, l2wrap=False)  # it would train padding

    if eval_files:
        with naming_eval_seq_len(options):
            scored = reader.read_held_out(eval_files, options.eval_seq_len or options.seq_len)
    if scored:
        run = _with_evaluation(run, scored, options, reader, settings, capacity)
    # A resumed run goes on unscored.
    if (eval_files or options.held_out) and not (run.has_held_out or resumed):
        held = name_of(eval_files) if eval_files else "what --held-out takes"
        raise GradgateError(
            f"All of {held} is also trained on, so nothing is held out; give --eval-data other "
            "data."
        )
    return run, settings


def _sized(
    data: ExampleSet,
    options: TrainConfig,
    reader: Reader,
    settings: Settings,
    capacity: Capacity | None,
) -> tuple[ExampleSet, Settings]:
    """Choose each size that no flag gives, to suit the examples and the memory."""
    chooses_batch = not (options.batch_size or options.accumulation_steps)
    if chooses_batch and not options.pack:
        settings = with_small_steps(settings, data.epoch_examples)
    if capacity and not options.seq_len:

        def fits(length: int) -> bool:
            return capacity.trains(reader.config, (settings.batch_size, length))

        if chooses_batch and data.seq_len > reader.usual_length and not fits(data.seq_len):
            rows = settings.batch_size * settings.accumulation_steps
            settings = replace(settings, batch_size=1, accumulation_steps=rows)
        data = within_memory(data, reader.usual_length, fits)
    if options.pack_len:
        data = replace(data, pack_len=options.pack_len)
    elif data.packed and not options.pack:
        data = with_enough_rows(data, settings.rows_per_step)
    return data, settings


def _with_evaluation(
    run: RunData,
    read: Stream | ExampleSet,
    options: TrainConfig,
    reader: Reader,
    settings: Settings,
    capacity: Capacity | None,
) -> RunData:
    """The run with this data held out, less what it trains on. It may be of another kind."""
    training, seq_len = run.training, options.eval_seq_len or options.seq_len
    trained = training.training if isinstance(training, Corpus) else training
    if isinstance(read, Stream):
        usual = settings.seq_len if isinstance(training, Corpus) else reader.usual_length
        tokens, left_out = new_documents(read.tokens, trained, reader.tokenizer)
        if left_out and tokens.size < 2:
            return replace(run, left_out=left_out)
        found = reader.as_examples(Stream(tokens, seq_len or usual, read.name))
        new = new_rows(found, trained)
    else:
        found, left_out = read, 0
        if capacity and not seq_len:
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
        return replace(run, left_out=left_out)
    return replace(run, evaluation=replace(found, examples=new), left_out=left_out)


def _identity(data: ExampleSet, name: str) -> dict[str, str | int | bool]:
    return {
        f"{name} examples": len(data.examples),
        f"{name} tokens": data.trained,
        f"digest of the {name} tokens": data.examples.digest,
    }
