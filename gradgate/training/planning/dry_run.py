"""The sizes that decide a run's memory, found without a model's weights or any data."""

import os
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from gradgate.formats.huggingface.adapter import read_adapter
from gradgate.formats.huggingface.bitsandbytes import claims_nf4, quantization_settings
from gradgate.formats.huggingface.hub import ADAPTER_CONFIG, CONFIG, Folder, is_hub_name
from gradgate.formats.huggingface.model import holds_weights
from gradgate.gpu.runtimes.dry import no_weights
from gradgate.inference import row_length
from gradgate.models import Source, read_source
from gradgate.models.adapters import read_saved_adapter
from gradgate.models.locations import locate
from gradgate.models.reading import config_of, described
from gradgate.models.source import adapted, quantized
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.engine import RunShapes
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.training.config import TrainConfig
from gradgate.training.planning.capacity import Capacity
from gradgate.training.planning.data_plan import plan_data
from gradgate.training.planning.model_plan import plan_model, trained_model
from gradgate.training.planning.token_rows import with_rows_for
from gradgate.training.presets import fine_tuning
from gradgate.training.settings import Settings

# The options that `remedies` varies most often, and that have no say in the model.
_STEP_SIZES: dict[str, Any] = dict.fromkeys(
    ("batch_size", "accumulation_steps", "seq_len", "gpus", "ranks", "memory_limit")
)


class RunSizes(NamedTuple):
    config: ModelConfig
    settings: Settings
    shapes: RunShapes


def dry_run(options: TrainConfig, capacity: Capacity) -> RunSizes:
    """Find a run's sizes. Without data, every row counts as full, and as trained and scored."""
    source, tokenizer, defaults = _model(replace(options, **_STEP_SIZES))
    if options.data and tokenizer:
        run, settings = plan_data(options, source, tokenizer, defaults, capacity)
        config = with_rows_for(source, tokenizer, run, options.train_tokens).config
        return RunSizes(config, settings, run.shapes(settings))
    settings = defaults.overridden_by(options)
    full = {(settings.batch_size, settings.seq_len)}
    shapes = RunShapes(full, full, ignores_targets=options.model is not None)
    return RunSizes(source.config, settings, shapes)


@lru_cache(maxsize=1)
def _model(options: TrainConfig) -> tuple[Source, Tokenizer | None, Settings]:
    if options.model and not (options.data or options.tokenizer):  # then a config.json is enough
        source = trained_model(options.model, options, resumed=False, read=_read)
        return source, None, fine_tuning(source.config, row_length(source))
    return plan_model(options, read=_read)


def _read(model: str, adapter: str | None, quantize: str | None, allow_other_base: bool) -> Source:
    """Read a model like `read_source`, but from config.json if its weights are not here."""
    place = locate(model)
    if isinstance(place, Folder) and not (_is_here(model) and holds_weights(place)):
        if ADAPTER_CONFIG in place and not holds_weights(place):
            own = read_adapter(place)
            if own.base and is_hub_name(own.base) and not _is_here(own.base):
                return _read(own.base, adapter or model, quantize, allow_other_base)
        elif CONFIG in place:
            config = config_of(place)
            source = described(place, config, no_weights(config))
            if tuning := adapter or (ADAPTER_CONFIG in place and model):
                source = adapted(source, read_saved_adapter(tuning))
            return quantized(source, _stored_quantization(place) or quantize)
    return read_source(model, adapter=adapter, quantize=quantize, allow_other_base=allow_other_base)


def _stored_quantization(folder: Folder) -> str | None:
    if not claims_nf4(fields := folder.fields(CONFIG)):
        return None
    double = quantization_settings(fields).get("bnb_4bit_use_double_quant", bool)
    return "nf4-double" if double else "nf4"


def _is_here(name: str) -> bool:
    return os.path.exists(name)  # noqa: PTH110, as Path's can raise
