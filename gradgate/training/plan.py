"""From what the user asked for to a run that is known to be possible."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradgate.sources import Source, read_source, with_attention
from gradgate.tokenizer import BYTES, Tokenizer, check_fits, read_tokenizer, tokenizer_for
from gradgate.training.corpus import Corpus, read_tokens
from gradgate.training.initialization import initial_weights
from gradgate.training.presets import DEFAULT_PRESET, FINE_TUNING, PRESETS, Preset
from gradgate.training.settings import Settings
from oracle.spec.config import RwkvConfig
from oracle.spec.errors import GradgateError


@dataclass(frozen=True)
class Plan:
    """`pretrained` is the model to start from, or None to start from scratch."""

    config: RwkvConfig
    pretrained: Source | None
    tokenizer: Tokenizer
    corpus: Corpus
    settings: Settings

    def starting_point(self) -> Source:
        """Drawing new weights can take a while, so it waits until everything else is checked."""
        if self.pretrained is not None:
            return self.pretrained
        return Source(self.config, initial_weights(self.config, self.settings.seed))


def plan_run(
    *,
    data: Path | None = None,
    preset: str | None = None,
    model: Path | None = None,
    tokenizer: str | None = None,
    chunk: int | None = None,
    top_k: int | None = None,
    epochs: float | None = None,
    held_out_tokens: int | None = None,
    settings: Mapping[str, Any],
) -> Plan:
    """The arguments are `gradgate train`'s flags. `settings` that are None keep their default."""
    given = {name: value for name, value in settings.items() if value is not None}
    if preset is not None and model is not None:
        raise GradgateError("Give either --preset or --model, not both.")
    if epochs is not None and "steps" in given:
        raise GradgateError("Give either --steps or --epochs, not both.")

    if model is None:
        chosen = _preset(DEFAULT_PRESET if preset is None else preset)
        pretrained, defaults = None, chosen.settings
        vocabulary = read_tokenizer(BYTES if tokenizer is None else tokenizer)
        config = with_attention(_sized_for(vocabulary, chosen), chunk, top_k)
    else:
        pretrained = read_source(model, chunk, top_k)
        defaults = replace(FINE_TUNING, seq_len=pretrained.seq_len or FINE_TUNING.seq_len)
        vocabulary = tokenizer_for(pretrained, tokenizer)
        config = pretrained.config

    resolved = replace(defaults, **given)
    tokens = read_tokens(data, vocabulary)
    corpus = Corpus.split(tokens, held_out_tokens, config.vocab_size, resolved.seq_len)
    if epochs is not None:
        resolved = replace(resolved, steps=_steps_for(epochs, corpus, resolved))
    return Plan(config, pretrained, vocabulary, corpus, resolved)


def _preset(name: str) -> Preset:
    if name not in PRESETS:
        raise GradgateError(f"--preset must be one of {', '.join(PRESETS)}, not {name!r}.")
    return PRESETS[name]


def _sized_for(tokenizer: Tokenizer, preset: Preset) -> RwkvConfig:
    if not preset.fixed_vocabulary:
        return replace(preset.config, vocab_size=tokenizer.vocab_size)
    check_fits(tokenizer, preset.config)
    return preset.config


def _steps_for(epochs: float, corpus: Corpus, settings: Settings) -> int:
    if not 0 < epochs <= 1e9:
        raise GradgateError(f"--epochs must be above 0 and at most 1e9, not {epochs}.")
    return math.ceil(epochs * corpus.rows_per_epoch(settings.seq_len) / settings.rows_per_step)
