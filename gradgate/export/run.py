"""From a request to its files. What a format cannot hold is refused before anything is written."""

import warnings
from dataclasses import replace
from importlib.util import find_spec
from typing import cast

from gradgate.export.destination import new_file, new_folder
from gradgate.export.dtypes import base_dtype
from gradgate.export.entrenar import as_entrenar
from gradgate.export.hugging_face import write_folder
from gradgate.export.peft_folder import write_peft_folder
from gradgate.export.request import Request
from gradgate.export.rwkv import write_rwkv, write_state
from gradgate.export.text_side import TextSide, text_side
from gradgate.formats.entrenar import write_entrenar
from gradgate.formats.huggingface.hub import ADAPTER_CONFIG, CONFIG
from gradgate.formats.record import attention_of
from gradgate.models import Source, read_source
from gradgate.models.source import quantized
from gradgate.oracle.spec.arrays import Weights
from gradgate.oracle.spec.config import RwkvConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.lora import Lora
from gradgate.tokenization.tokenizer import has_tokenizer, tokenizer_for
from gradgate.tokenization.world import WORLD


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
    source = read_source(
        request.model,
        adapter=request.adapter,
        revision=request.revision,
        allow_other_base=request.allow_other_base,
    )
    if request.merge_onto != "original":
        return quantized(source, request.merge_onto)
    if source.is_stored_in_4_bits:
        raise GradgateError(
            f"{source.base} stores only 4 bits, so --merge-onto original needs the dense model "
            "as --model, the run as --adapter, and --allow-other-base."
        )
    return replace(source, config=replace(source.config, quantize=None))


def _hf(source: Source, request: Request) -> str:
    if isinstance(source.config, RwkvConfig):
        endings = ".pth" if source.config.attention_blocks else ".pth or .gguf"
        raise GradgateError(f"transformers has no RWKV; end --out in {endings}.")
    text = _text_if_known(source, request)
    if text is None or text.tokenizer.definition == WORLD:
        cause = "transformers has no World tokenizer" if text else "This model has no tokenizer"
        warnings.warn(f"{cause}, so the folder gets none.", stacklevel=2)
    dtype = request.dtype or base_dtype(source)
    with new_folder(request.out, last=CONFIG) as folder:
        write_folder(folder, source, text, dtype)
    return f"Wrote {request.out}: a Hugging Face model in {dtype}{_merge_of(source)}."


def _peft(source: Source, request: Request) -> str:
    _lora_of(source, request)
    with new_folder(request.out, last=ADAPTER_CONFIG) as folder:
        weights = cast(Weights, source.weights)
        write_peft_folder(folder, source, weights, _text_if_known(source, request))
    return f"Wrote {request.out}: an adapter for {source.base}, in PEFT's format."


def _entrenar(source: Source, request: Request) -> str:
    if isinstance(config := source.config, RwkvConfig):
        raise GradgateError("entrenar's seven modules are a transformer's; export RWKV as pth.")
    if (lora := _lora_of(source, request)).tokens:
        raise GradgateError(
            "entrenar's file has no place for this adapter's token rows; export as peft, or train "
            "with --no-train-tokens."
        )
    saved = as_entrenar(source, lora, request.adapter or request.model)
    out = request.out if request.out.suffix.lower() == ".json" else request.out / saved.file_name
    with new_file(out) as path:
        write_entrenar(path, saved, config)
    kept = "with Adam's moments" if saved.moments.updates else "with moments of zero"
    return f"Wrote {out}: entrenar's checkpoint, {kept}."


def _state(source: Source, request: Request) -> str:
    if request.merge_onto:
        raise GradgateError("A state is not merged, so leave --merge-onto out.")
    dtype = request.dtype or "float32"
    with new_file(request.out) as path:
        write_state(path, source, dtype)
    base = f"{source.base}{f' in {kind}' if (kind := source.config.quantize) else ''}"
    return f"Wrote {request.out}: a state for {base}, in {dtype}{_sparsity_of(source)}."


def _pth(source: Source, request: Request) -> str:
    if not isinstance(config := source.config, RwkvConfig):
        raise GradgateError(f"A .pth holds RWKV, not a {config.family}; export as hf or gguf.")
    dtype = request.dtype or base_dtype(source)
    with new_file(request.out) as path:
        write_rwkv(path, source, config, dtype)
    name = "RWKV-X" if config.attention_blocks else "RWKV-7"
    return f"Wrote {request.out}: {name} in {dtype}{_merge_of(source)}{_sparsity_of(source)}."


def _gguf(source: Source, request: Request) -> str:
    if isinstance(source.config, RwkvConfig) and source.config.attention_blocks:
        raise GradgateError("llama.cpp does not run RWKV-X; end --out in .pth.")
    if find_spec("gguf") is None:
        raise GradgateError("GGUF needs the package gguf: install gradgate's extra gguf.")
    from gradgate.export.gguf_file import write_gguf

    text = text_side(source, tokenizer_for(source, request.tokenizer), request.chat_template)
    dtype = request.dtype or base_dtype(source)
    with new_file(request.out) as path:
        write_gguf(path, source, text, dtype)
    return f"Wrote {request.out}: GGUF in {dtype}{_merge_of(source)}."


def _lora_of(source: Source, request: Request) -> Lora:
    if source.config.lora is None:
        raise GradgateError(f"{request.model} has no adapter; give --adapter, or another --format.")
    return source.config.lora


def _text_if_known(source: Source, request: Request) -> TextSide | None:
    if not (request.tokenizer or has_tokenizer(source)):
        return None
    return text_side(source, tokenizer_for(source, request.tokenizer), request.chat_template)


def _sparsity_of(source: Source) -> str:
    """The settings to give RWKV-X's own code, which does not read them from the file."""
    chunk, top_k = attention_of(source.config)
    return f"; in RWKV-X, use chunks of {chunk} and moba_topk {top_k + 1}" if top_k else ""


def _merge_of(source: Source) -> str:
    config = source.config
    if config.lora:
        return f", with the adapter merged onto the {config.quantize or 'original'} base"
    return f", decoded from {config.quantize}" if config.quantize else ""
