"""From what the user asked for to a run that is known to be possible."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradgate.formats.weights import LazyWeights
from gradgate.sources import Source, read_source, with_attention
from gradgate.tokenizer import BYTES, Tokenizer, check_fits, read_tokenizer, tokenizer_for
from gradgate.training.adaptation import LoraFlags
from gradgate.training.corpus import Corpus, read_tokens
from gradgate.training.example_set import ExampleSet
from gradgate.training.initialization import initial_weights
from gradgate.training.presets import DEFAULT_PRESET, PRESETS, Preset, fine_tuning
from gradgate.training.reader import Reader
from gradgate.training.settings import Settings
from gradgate.training.templates import companions_after
from oracle.spec.batch import Batch
from oracle.spec.config import ModelConfig, RwkvConfig
from oracle.spec.engine import RunShapes
from oracle.spec.errors import GradgateError, check_positive
from oracle.spec.nf4 import StoredWeights
from oracle.spec.parameters import trainable_table

LONGEST_WARMUP = 100


@dataclass(frozen=True)
class Plan:
    """`source` lacks the weights that the run is to draw: a new adapter's, or a preset's all."""

    source: Source
    tokenizer: Tokenizer
    data: Corpus | ExampleSet
    settings: Settings
    eval_data: ExampleSet | None = None
    recompute: bool = False
    memory_limit: float | None = None  # GiB

    @property
    def config(self) -> ModelConfig:
        return self.source.config

    def starting_weights(self) -> StoredWeights:
        """Drawing new weights can take a while, so it waits until everything else is checked."""
        stored = self.source.weights
        if trainable_table(self.config).keys() <= set(stored):
            return stored
        return LazyWeights.joined(stored, initial_weights(self.config, self.settings.seed))

    def without_padding(self) -> "Plan":
        data = self.data if isinstance(self.data, Corpus) else replace(self.data, padded=False)
        eval_data = self.eval_data and replace(self.eval_data, padded=False)
        return replace(self, data=data, eval_data=eval_data)

    def shapes(self) -> RunShapes:
        data, rows = self.data, self.settings.batch_size
        scored = self.eval_data.shapes(rows) if self.eval_data else set()
        if isinstance(data, ExampleSet):
            return RunShapes(data.shapes(rows), scored)
        trained = {data.largest_shape(self.settings)}
        return RunShapes(trained, trained if data.held_out.size else scored, ignores_targets=False)

    def held_out_batches(self) -> Iterator[Batch]:
        if self.eval_data:
            yield from self.eval_data.each_once(self.settings.batch_size)
        elif isinstance(self.data, Corpus):
            yield from self.data.held_out_batches(self.settings)


@dataclass(frozen=True)
class ModelFlags:
    """The flags of `gradgate train` that choose the model and what of it is trained."""

    preset: str | None = None
    model: str | None = None
    adapter: str | None = None
    quantize: str | None = None
    lora: LoraFlags = LoraFlags()  # noqa: RUF009, as it is frozen
    tokenizer: str | None = None
    chunk: int | None = None
    top_k: int | None = None
    recompute: bool = False
    memory_limit: float | None = None  # GiB


@dataclass(frozen=True)
class DataFlags:
    """Those that choose the data, and how much of it is trained on."""

    data: Path | None = None
    eval_data: Path | None = None
    chat_template: Path | None = None
    held_out_tokens: int | None = None
    epochs: float | None = None


def plan_run(model: ModelFlags, flags: DataFlags, settings: Mapping[str, Any]) -> Plan:
    """`settings` that are None keep their default. No large weight is read."""
    given = {name: value for name, value in settings.items() if value is not None}
    _check_flags(model, flags, given)
    source, tokenizer, defaults = _from_scratch(model) if model.model is None else _trained(model)
    config = source.config

    reader = Reader(source, tokenizer, flags.data, flags.chat_template)
    data, chosen = _training_data(flags, reader, defaults, given)
    eval_data = reader.examples(flags.eval_data, chosen.seq_len) if flags.eval_data else None
    if flags.data and isinstance(data, ExampleSet):
        companions = companions_after(source, reader.chat, flags.data, flags.chat_template)
        source = replace(source, companions=companions)

    tunes_transformer = model.model is not None and not isinstance(config, RwkvConfig)
    sized_by_data = tunes_transformer or isinstance(data, ExampleSet)
    if flags.epochs is not None or (sized_by_data and "steps" not in given):
        steps = (flags.epochs or 1) * data.steps_per_epoch(chosen)
        chosen = replace(chosen, steps=max(math.ceil(round(steps, 6)), 1))
    if sized_by_data and "warmup_steps" not in given:
        chosen = replace(chosen, warmup_steps=min(chosen.steps // 20, LONGEST_WARMUP))
    return Plan(source, tokenizer, data, chosen, eval_data, model.recompute, model.memory_limit)


def _check_flags(model: ModelFlags, flags: DataFlags, given: Mapping[str, Any]) -> None:
    for one, other, names in (
        (model.preset, model.model, "--preset or --model"),
        (given.get("steps"), flags.epochs, "--steps or --epochs"),
        (flags.held_out_tokens, flags.eval_data, "--held-out-tokens or --eval-data"),
    ):
        if one is not None and other is not None:
            raise GradgateError(f"Give either {names}, not both.")
    if flags.epochs is not None and not 0 < flags.epochs <= 1e9:
        raise GradgateError(f"--epochs must be above 0 and at most 1e9, not {flags.epochs}.")
    if model.memory_limit is not None:
        check_positive("--memory-limit", model.memory_limit)


def _trained(flags: ModelFlags) -> tuple[Source, Tokenizer, Settings]:
    source = read_source(
        str(flags.model), flags.chunk, flags.top_k, adapter=flags.adapter, quantize=flags.quantize
    )
    source = replace(source, config=flags.lora.applied_to(source.config))
    return source, tokenizer_for(source, flags.tokenizer), fine_tuning(source.config)


def _from_scratch(flags: ModelFlags) -> tuple[Source, Tokenizer, Settings]:
    others = {"--adapter": flags.adapter, "--quantize": flags.quantize}
    if freezing := [flag for flag, value in others.items() if value is not None] + flags.lora.named:
        raise GradgateError(f"{freezing[0]} adapts a trained model, so it needs --model.")
    preset = _preset(DEFAULT_PRESET if flags.preset is None else flags.preset)
    tokenizer = read_tokenizer(BYTES if flags.tokenizer is None else flags.tokenizer)
    if preset.fixed_vocabulary:
        check_fits(tokenizer, config := preset.config)
    else:
        config = replace(preset.config, vocab_size=tokenizer.vocab_size)
    config = with_attention(config, flags.chunk, flags.top_k)
    return Source(config, {}, seq_len=preset.settings.seq_len), tokenizer, preset.settings


def _preset(name: str) -> Preset:
    if name not in PRESETS:
        raise GradgateError(f"--preset must be one of {', '.join(PRESETS)}, not {name!r}.")
    return PRESETS[name]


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
