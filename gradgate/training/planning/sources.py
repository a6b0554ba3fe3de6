"""A run's sources of data: their files, what is held out of each, and how they are mixed."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from pathlib import Path

from gradgate.data.rows.files import find_files, find_held_out, find_splits
from gradgate.data.tokens.examples import Examples
from gradgate.data.tokens.holding_out import hold_out
from gradgate.formats.long_array import LongArray
from gradgate.options.data import check_weights
from gradgate.options.wording import reworded
from gradgate.oracle.spec.errors import GradgateError
from gradgate.training.batches.corpus import Corpus, usual_tail
from gradgate.training.batches.example_set import ExampleSet
from gradgate.training.batches.mixing import Ingredient, MixedCorpus, MixedExamples
from gradgate.training.config import TrainConfig
from gradgate.training.planning.reader import Reader, Stream


def find_sources(options: TrainConfig) -> tuple[list[list[Path]], list[Path]]:
    """Each source's files, and those to score. Without weights, all the data is one source."""
    names = [*options.data]
    check_weights(options.data_weights, len(names))
    groups = [[name] for name in names] if options.data_weights else [names]
    if options.held_out or options.held_out_tokens is not None:
        sources, scored = [*map(find_files, groups)], []
    else:
        splits = [*map(find_splits, groups)]
        sources = [each.train for each in splits]
        validation = [path for each in splits for path in each.validation]
        scored = find_held_out([*options.eval_data]) or validation
    seen = set()
    for path in (path.resolve() for files in sources for path in files):
        if path in seen:
            raise GradgateError(f"{path} is in two sources, so --data-weights gives it two shares.")
        seen.add(path)
    return sources, scored


def corpus_of(
    streams: Sequence[Stream], options: TrainConfig, vocab_size: int, has_eval_data: bool
) -> Corpus:
    """Mix the streams, after holding out the same fraction at the end of each."""
    total, seq_len = sum(stream.tokens.size for stream in streams), streams[0].seq_len
    tail = 0 if has_eval_data else options.held_out_tokens
    if options.held_out and (tail := round(options.held_out * total)) < 2 * len(streams):
        raise _nothing_held_out(options.held_out)
    tail = usual_tail(total) if tail is None else tail
    if len(streams) == 1:
        return Corpus.split(streams[0].tokens, tail, vocab_size, seq_len)
    parts = [
        Corpus.split(tokens, round(tail * tokens.size / max(total, 1)), vocab_size, seq_len, name)
        for tokens, _, name in streams
    ]
    return MixedCorpus.of(parts, _ingredients(options, [p.training for p in parts]), seq_len)


def examples_of(
    sources: Sequence[Examples], name: str, options: TrainConfig, reader: Reader
) -> tuple[ExampleSet, ExampleSet | None]:
    """Mix the examples -> those to train on, and those that --held-out takes of each source."""
    if len(sources) == 1 and not options.held_out:
        return reader.laid_out(sources[0], options.seq_len), None
    trained, held_out = [source.marked for source in sources], None
    if options.held_out:
        sides = [hold_out(source, options.held_out) for source in sources]
        trained, held = [side[0] for side in sides], LongArray.joined([side[1] for side in sides])
        if not held.size:
            raise _nothing_held_out(options.held_out)
        seq_len = options.eval_seq_len or options.seq_len
        with naming_eval_seq_len(options):
            cut = reader.cut(held, seq_len, f"the held-out part of {name}")
        held_out = reader.laid_out(cut, seq_len)

    examples = reader.cut(LongArray.joined(trained), options.seq_len, name)
    examples = replace(examples, has_conversation=any(each.has_conversation for each in sources))
    data = reader.laid_out(examples, options.seq_len)
    if len(sources) > 1:
        layout = {field.name: getattr(data, field.name) for field in fields(data)}
        data = MixedExamples(**layout, ingredients=_ingredients(options, trained))
    return data, held_out


def naming_eval_seq_len(options: TrainConfig) -> AbstractContextManager[None]:
    """Have errors about held-out rows name the flag that set their length."""
    flag = "--eval-seq-len" if options.eval_seq_len else "--seq-len"
    return reworded(lambda message: message.replace("--seq-len", flag), warnings_too=False)


def _ingredients(options: TrainConfig, tokens: Sequence[LongArray]) -> list[Ingredient]:
    given = zip(options.data, options.data_weights or (), tokens, strict=True)
    return [Ingredient(str(name), weight, own.size) for name, weight, own in given]


def _nothing_held_out(fraction: float) -> GradgateError:
    return GradgateError(f"--held-out {fraction:g} holds out nothing of so little data; raise it.")
