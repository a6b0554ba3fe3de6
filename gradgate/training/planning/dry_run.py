"""The sizes that decide a run's memory, found without a model's weights or any data."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from gradgate.formats.huggingface.adapter import read_adapter
from gradgate.formats.huggingface.bitsandbytes import claims_nf4
from gradgate.formats.huggingface.config import read_config
from gradgate.formats.huggingface.hub import ADAPTER_CONFIG, CONFIG, Folder, is_hub_name
from gradgate.formats.huggingface.model import holds_weights
from gradgate.gpu.runtimes.dry import no_weights
from gradgate.inference import row_length
from gradgate.models import Source, read_source
from gradgate.models.adapters import read_tuning
from gradgate.models.places import locate
from gradgate.models.reading import described
from gradgate.models.source import adapted, quantized
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.engine import RunShapes
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.training.planning.data_plan import DataFlags, plan_data
from gradgate.training.planning.model_plan import ModelFlags, plan_model
from gradgate.training.planning.token_rows import with_rows_for
from gradgate.training.settings import Settings


class Outline(NamedTuple):
    config: ModelConfig
    settings: Settings
    shapes: RunShapes


def outline_run(model: ModelFlags, data: DataFlags, given: Mapping[str, Any]) -> Outline:
    """Without data, every row is taken to be full, and to be trained and scored."""
    source, tokenizer, defaults = _outline_model(model)
    if data.data:
        run, settings = plan_data(data, source, tokenizer, defaults, given)
        config = with_rows_for(source, tokenizer, run, model).config
        return Outline(config, settings, run.shapes(settings))
    settings = replace(defaults, **{"seq_len": row_length(source), **given})
    full = {(settings.batch_size, settings.seq_len)}
    shapes = RunShapes(full, full, ignores_targets=model.model is not None)
    return Outline(source.config, settings, shapes)


@lru_cache(maxsize=1)
def _outline_model(flags: ModelFlags) -> tuple[Source, Tokenizer, Settings]:
    return plan_model(flags, _read)


def _read(model: str, adapter: str | None, quantize: str | None, allow_other_base: bool) -> Source:
    """`read_source`, but config.json stands in for weights that are not on this machine."""
    place = locate(model)
    if isinstance(place, Folder) and not (_is_here(model) and holds_weights(place)):
        if ADAPTER_CONFIG in place and not holds_weights(place):
            own = read_adapter(place)
            if own.base and is_hub_name(own.base) and not _is_here(own.base):
                return _read(own.base, adapter or model, quantize, allow_other_base)
        elif CONFIG in place:
            config = read_config(place.fields(CONFIG))
            source = described(place, config, no_weights(config))
            if tuning := adapter or (ADAPTER_CONFIG in place and model):
                source = adapted(source, read_tuning(tuning))
            return quantized(source, _stored_quantization(place) or quantize)
    return read_source(model, adapter=adapter, quantize=quantize, allow_other_base=allow_other_base)


def _stored_quantization(folder: Folder) -> str | None:
    if not claims_nf4(fields := folder.fields(CONFIG)):
        return None
    double = fields.inner("quantization_config").get("bnb_4bit_use_double_quant", bool)
    return "nf4-double" if double else "nf4"


def _is_here(name: str) -> bool:
    return os.path.exists(name)  # noqa: PTH110, as Path's can raise
