"""The sizes that decide a run's memory, found without a model's weights or any data."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from gpu.runtimes.dry import no_weights
from gradgate.formats.adapter import read_adapter
from gradgate.formats.bitsandbytes import claims_nf4
from gradgate.formats.hf_config import read_config
from gradgate.formats.hf_model import holds_weights
from gradgate.formats.hub import ADAPTER_CONFIG, CONFIG, Folder, is_hub_name
from gradgate.inference import row_length
from gradgate.sources import Source, with_attention
from gradgate.sources.places import locate, locate_adapter
from gradgate.sources.reading import described
from gradgate.sources.source import adapted, quantized
from gradgate.tokenizer import Tokenizer, tokenizer_for
from gradgate.training.data_plan import DataFlags, plan_data
from gradgate.training.model_plan import ModelFlags, plan_model
from gradgate.training.presets import fine_tuning
from gradgate.training.settings import Settings
from oracle.spec.config import ModelConfig
from oracle.spec.engine import RunShapes
from oracle.spec.errors import GradgateError


class Outline(NamedTuple):
    config: ModelConfig
    settings: Settings
    shapes: RunShapes


def outline_run(model: ModelFlags, data: DataFlags, given: Mapping[str, Any]) -> Outline:
    """Without data, every row is taken to be full, and to be trained and scored."""
    source, tokenizer, defaults = _outline_model(model)
    if data.data:
        run, settings = plan_data(data, source, tokenizer, defaults, given)
        return Outline(source.config, settings, run.shapes(settings))
    settings = replace(defaults, **{"seq_len": row_length(source), **given})
    full = {(settings.batch_size, settings.seq_len)}
    shapes = RunShapes(full, full, ignores_targets=model.model is not None)
    return Outline(source.config, settings, shapes)


@lru_cache(maxsize=1)
def _outline_model(flags: ModelFlags) -> tuple[Source, Tokenizer, Settings]:
    """`plan_model`, but config.json stands in for weights that are not on this machine."""
    if flags.model is None or flags.preset is not None:
        return plan_model(flags)
    place = locate(flags.model)
    if isinstance(place, Path) or (_is_here(flags.model) and holds_weights(place)):
        return plan_model(flags)
    if ADAPTER_CONFIG in place and not holds_weights(place):
        own = read_adapter(place)
        if own.base and is_hub_name(own.base) and not _is_here(own.base):
            adapter, quantize = flags.adapter or flags.model, flags.quantize or own.quantize
            return _outline_model(
                replace(flags, model=own.base, adapter=adapter, quantize=quantize)
            )
    elif CONFIG in place:
        return _from_config(place, flags)
    return plan_model(flags)


def _from_config(folder: Folder, flags: ModelFlags) -> tuple[Source, Tokenizer, Settings]:
    if flags.train_only or flags.add_attention is not None or flags.segment is not None:
        raise GradgateError("--train-only, --add-attention and --segment are only for RWKV.")
    fields = folder.fields(CONFIG)
    config = read_config(fields)
    with_attention(config, flags.chunk, flags.top_k)
    quantize = flags.quantize
    if claims_nf4(fields):
        double = fields.inner("quantization_config").get("bnb_4bit_use_double_quant", bool)
        quantize = "nf4-double" if double else "nf4"
    source = quantized(described(folder, config, no_weights(config)), quantize)
    if adapter := flags.adapter or (ADAPTER_CONFIG in folder and flags.model):
        source = adapted(source, read_adapter(locate_adapter(adapter)))
    source = replace(source, config=flags.lora.applied_to(source.config))
    return source, tokenizer_for(source, flags.tokenizer), fine_tuning(source.config)


def _is_here(name: str) -> bool:
    return os.path.exists(name)  # noqa: PTH110, as Path's can raise
