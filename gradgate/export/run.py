"""From a request to its files. What a format cannot hold is refused before anything is written."""

import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from gradgate.export.destination import new_file, new_folder
from gradgate.export.dtypes import base_dtype
from gradgate.export.entrenar import as_entrenar
from gradgate.export.hugging_face import write_folder
from gradgate.export.request import Request
from gradgate.export.rwkv import write_rwkv, write_state
from gradgate.export.text_side import text_side
from gradgate.formats.adapter import write_adapter
from gradgate.formats.entrenar import write_entrenar
from gradgate.formats.hub import ADAPTER_CONFIG, CONFIG
from gradgate.sources import Source, read_source
from gradgate.sources.source import adapted, quantized
from gradgate.sources.tunings import read_tuning
from gradgate.tokenizer import ByteTokenizer
from gradgate.world import WORLD
from oracle.spec.arrays import Weights
from oracle.spec.config import RwkvConfig
from oracle.spec.errors import GradgateError
from oracle.spec.tuning import Lora


def run_export(request: Request) -> str:
    """Write what is asked for, and return a line that says so."""
    writers = {"hf": _hf, "peft": _peft, "pth": _pth, "gguf": _gguf, "entrenar": _entrenar}
    chosen, source = request.checked_format(), _as_trained(request)
    if isinstance(source.config, RwkvConfig) and source.config.has_state:
        if chosen != "pth":
            raise GradgateError(
                f"{chosen} cannot hold this model's learnt state; end --out in .pth."
            )
        return _state(source, request)
    return writers[chosen](source, request)


def _as_trained(request: Request) -> Source:
    """With its base in 4 bits if the adapter learnt on such a one, or as --merge-onto says."""
    source = read_source(request.model)
    if request.adapter is not None:
        tuning = read_tuning(request.adapter)
        source = adapted(quantized(source, tuning.quantize), tuning)
    if request.merge_onto != "original":
        return quantized(source, request.merge_onto) if request.merge_onto else source
    if source.is_stored_in_4_bits:
        raise GradgateError(
            f"{source.base} stores only 4 bits, so --merge-onto original needs the dense model "
            "as --model, and the run as --adapter."
        )
    return replace(source, config=replace(source.config, quantize=None))


def _hf(source: Source, request: Request) -> str:
    if isinstance(source.config, RwkvConfig):
        endings = ".pth" if source.config.attention_blocks else ".pth or .gguf"
        raise GradgateError(f"transformers has no RWKV; end --out in {endings}.")
    reads_bytes = source.config.vocab_size <= ByteTokenizer.vocab_size
    known = request.tokenizer or source.tokenizer or reads_bytes
    text = text_side(source, request.tokenizer, request.chat_template) if known else None
    if text is None or text.tokenizer.definition == WORLD:
        cause = "transformers has no World tokenizer" if text else "This model has no tokenizer"
        warnings.warn(f"{cause}, so the folder gets none, and no chat template.", stacklevel=2)
        text = None
    dtype = request.dtype or base_dtype(source)
    with new_folder(request.out, last=CONFIG) as folder:
        write_folder(folder, source, text, dtype)
    return f"Wrote {request.out}: a Hugging Face model in {dtype}{_merge_of(source)}."


def _peft(source: Source, request: Request) -> str:
    _lora_of(source, request)
    with new_folder(request.out, last=ADAPTER_CONFIG) as folder:
        weights = cast(Weights, source.weights)
        write_adapter(folder, source.config, weights, str(source.base), source.companions)
    return f"Wrote {request.out}: an adapter for {source.base}, in PEFT's format."


def _entrenar(source: Source, request: Request) -> str:
    if isinstance(config := source.config, RwkvConfig):
        raise GradgateError("entrenar's seven modules are a transformer's; export RWKV as pth.")
    saved = as_entrenar(source, _lora_of(source, request), request.adapter or request.model)
    out = request.out if request.out.suffix.lower() == ".json" else request.out / saved.file_name
    with new_file(out) as path:
        write_entrenar(path, saved, config)
    _warn_of_4_bits(source, out)
    kept = "with Adam's moments" if saved.moments.updates else "with moments of zero"
    return f"Wrote {out}: entrenar's checkpoint, {kept}."


def _state(source: Source, request: Request) -> str:
    if request.merge_onto:
        raise GradgateError("A state is not merged, so leave --merge-onto out.")
    dtype = request.dtype or "float32"
    with new_file(request.out) as path:
        write_state(path, source, dtype)
    _warn_of_4_bits(source, request.out)
    _warn_of_sparsity(source)
    return f"Wrote {request.out}: a state for {source.base}, in {dtype}."


def _pth(source: Source, request: Request) -> str:
    if not isinstance(config := source.config, RwkvConfig):
        raise GradgateError(f"A .pth holds RWKV, not a {config.family}; export as hf or gguf.")
    dtype = request.dtype or base_dtype(source)
    with new_file(request.out) as path:
        write_rwkv(path, source, config, dtype)
    _warn_of_sparsity(source)
    name = "RWKV-X" if config.attention_blocks else "RWKV-7"
    return f"Wrote {request.out}: {name} in {dtype}{_merge_of(source)}."


def _gguf(source: Source, request: Request) -> str:
    if isinstance(source.config, RwkvConfig) and source.config.attention_blocks:
        raise GradgateError("llama.cpp does not run RWKV-X; end --out in .pth.")
    if find_spec("gguf") is None:
        raise GradgateError("GGUF needs the package gguf: install gradgate's extra gguf.")
    from gradgate.export.gguf_file import write_gguf

    text = text_side(source, request.tokenizer, request.chat_template)
    dtype = request.dtype or base_dtype(source)
    with new_file(request.out) as path:
        write_gguf(path, source, text, dtype)
    return f"Wrote {request.out}: GGUF in {dtype}{_merge_of(source)}."


def _lora_of(source: Source, request: Request) -> Lora:
    if source.config.lora is None:
        raise GradgateError(f"{request.model} has no adapter; give --adapter, or another --format.")
    return source.config.lora


def _warn_of_4_bits(source: Source, out: Path) -> None:
    if kind := source.config.quantize:
        warnings.warn(f"{out} does not record that its base was {kind}.", stacklevel=2)


def _warn_of_sparsity(source: Source) -> None:
    if isinstance(config := source.config, RwkvConfig) and config.attention_blocks and config.top_k:
        warnings.warn(
            f"A .pth does not say how attention is sparse; load it with --chunk {config.chunk} "
            f"--top-k {config.top_k}, which in RWKV-X is moba_topk {config.top_k + 1}.",
            stacklevel=2,
        )


def _merge_of(source: Source) -> str:
    config = source.config
    if config.lora:
        return f", with the adapter merged onto the {config.quantize or 'original'} base"
    return f", decoded from {config.quantize}" if config.quantize else ""
