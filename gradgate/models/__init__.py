"""Finding and reading a model: from Hugging Face, a `.pth` file, a checkpoint or a run's folder."""

import os
from dataclasses import replace
from typing import get_args

from gradgate.files import trying_to
from gradgate.formats.huggingface.hub import ADAPTER_CONFIG, CONFIG, Folder, at_revision
from gradgate.models.adapters import read_saved_adapter
from gradgate.models.bases import check_base
from gradgate.models.locations import Location, locate
from gradgate.models.reading import config_of, described, read_location
from gradgate.models.source import DENSE, Source, adapted, quantized
from gradgate.oracle.spec.config import Quantization
from gradgate.oracle.spec.errors import check_choice

__all__ = ["Source", "read_description", "read_source"]


def read_source(
    source: Location,
    chunk: int | None = None,
    top_k: int | None = None,
    *,
    adapter: Location | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    allow_other_base: bool = False,
) -> Source:
    """Read a model and any adapter. A setting that is None stays as stored, or as trained."""
    if quantize is not None:
        check_choice("quantize", quantize, (*get_args(Quantization), DENSE))
    saved = None if adapter is None else read_saved_adapter(adapter)
    with trying_to(f"read {source}"):
        found = read_location(locate(at_revision(os.fspath(source), revision)))
        if saved:
            base, found = found, adapted(found, saved)  # first, as it explains a wrong size better
            if not allow_other_base:
                check_base(base, saved)
    found = quantized(found, quantize)
    return replace(found, config=found.config.with_moba(chunk, top_k))


def read_description(source: Location, revision: str | None = None) -> Source:
    """Read a model's config and tokenizer. A Hugging Face model's weights are not fetched."""
    with trying_to(f"read {source}"):
        place = locate(at_revision(os.fspath(source), revision))
        if not isinstance(place, Folder) or CONFIG not in place or ADAPTER_CONFIG in place:
            return read_location(place)
        return described(place, config_of(place), {})
