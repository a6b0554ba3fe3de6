"""Finding and reading a model: from Hugging Face, a `.pth` file, a checkpoint or a run's folder."""

from dataclasses import replace
from pathlib import Path
from typing import get_args

from gradgate.files import trying_to
from gradgate.formats.hf_config import read_config
from gradgate.formats.hub import ADAPTER_CONFIG, CONFIG
from gradgate.sources.places import Location, locate
from gradgate.sources.reading import described, read_place
from gradgate.sources.source import Source, adapted, quantized, with_attention
from gradgate.sources.tunings import read_tuning
from oracle.spec.errors import check_choice
from oracle.spec.tuning import Quantization

__all__ = ["Source", "read_description", "read_source", "with_attention"]


def read_source(
    source: Location,
    chunk: int | None = None,
    top_k: int | None = None,
    *,
    adapter: Location | None = None,
    quantize: str | None = None,
) -> Source:
    """Each setting that is None stays as the source has it. A `.pth` has dense attention."""
    if quantize is not None:
        check_choice("quantize", quantize, get_args(Quantization))
    extra = None if adapter is None else read_tuning(adapter)
    with trying_to(f"read {source}"):
        found = read_place(locate(source))

    found = quantized(found, quantize)
    found = found if extra is None else adapted(found, extra)
    return replace(found, config=with_attention(found.config, chunk, top_k))


def read_description(source: Location) -> Source:
    """For work on text alone. A Hugging Face model's weights are neither fetched nor needed."""
    with trying_to(f"read {source}"):
        place = locate(source)
        if isinstance(place, Path) or CONFIG not in place or ADAPTER_CONFIG in place:
            return read_place(place)
        return described(place, read_config(place.fields(CONFIG)), {})
