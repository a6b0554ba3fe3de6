"""Exporting a model. What a format cannot hold is refused before anything is written."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import cast

from gradgate.export.destination import new_file, new_folder
from gradgate.export.dtypes import base_dtype
from gradgate.export.entrenar import as_entrenar
from gradgate.export.fla import write_fla_folder
from gradgate.export.hugging_face import write_folder
from gradgate.export.options import ExportOptions
from gradgate.export.peft_folder import write_peft_folder
from gradgate.export.rwkv import write_rwkv, write_state
from gradgate.export.text_side import TextSide, text_side
from gradgate.formats.entrenar import write_entrenar
from gradgate.formats.huggingface.hub import ADAPTER_CONFIG, CONFIG
from gradgate.models import Source
from gradgate.models.source import quantized
from gradgate.oracle.spec.arrays import Weights
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.lora import Lora
from gradgate.tokenization.tokenizer import has_tokenizer, tokenizer_for


def export_model(source: Source, options: ExportOptions, origin: str) -> str:
    """Write the model, and return a line that says so. `origin` names its adapter, or else it."""
    writers: dict[str, Callable[[Source, ExportOptions], str]]
    writers = {"hf": _hf, "pth": _pth, "gguf": _gguf}
    writers |= {"peft": partial(_peft, origin), "entrenar": partial(_entrenar, origin)}
    chosen, source = options.checked_format(), _with_base(source, options)
    if refusal := source.config.export_refusal(chosen):
        raise GradgateError(refusal)
    if source.config.has_state:
        return _state(source, options)
    return writers[chosen](source, options)


def _with_base(source: Source, options: ExportOptions) -> Source:
    """The model with its base in 4 bits if the adapter was trained so, or as --merge-onto says."""
    if options.merge_onto != "original":
        return quantized(source, options.merge_onto)
    if source.is_stored_in_4_bits:
        raise GradgateError(
            f"{source.base} stores only 4 bits, so --merge-onto original needs the dense model "
            "as --model, the run as --adapter, and --allow-other-base."
        )
    return replace(source, config=replace(source.config, quantize=None))


def _hf(source: Source, options: ExportOptions) -> str:
    text = _text_if_known(source, options)
    if text is None:
        warnings.warn("This model has no tokenizer, so the folder gets none.", stacklevel=2)
    write = write_fla_folder if source.config.is_recurrent else write_folder
    dtype = options.dtype or base_dtype(source)
    with new_folder(options.out, last=CONFIG) as folder:
        write(folder, source, text, dtype)
    return f"Wrote {options.out}: a Hugging Face model in {dtype}{_merge_of(source)}."


def _peft(origin: str, source: Source, options: ExportOptions) -> str:
    _lora_of(source, origin)
    with new_folder(options.out, last=ADAPTER_CONFIG) as folder:
        weights = cast(Weights, source.weights)
        write_peft_folder(folder, source, weights, _text_if_known(source, options))
    return f"Wrote {options.out}: an adapter for {source.base}, in PEFT's format."


def _entrenar(origin: str, source: Source, options: ExportOptions) -> str:
    if (lora := _lora_of(source, origin)).tokens:
        raise GradgateError(
            "entrenar's file has no place for this adapter's token rows; export as peft, or train "
            "with --no-train-tokens."
        )
    saved = as_entrenar(source, lora, origin)
    out = options.out if options.out.suffix.lower() == ".json" else options.out / saved.file_name
    with new_file(out) as path:
        write_entrenar(path, saved, source.config)
    kept = "with Adam's moments" if saved.optimizer.updates else "with moments of zero"
    return f"Wrote {out}: entrenar's checkpoint, {kept}."


def _state(source: Source, options: ExportOptions) -> str:
    if options.merge_onto:
        raise GradgateError("A state is not merged, so leave --merge-onto out.")
    dtype = options.dtype or "float32"
    with new_file(options.out) as path:
        write_state(path, source, dtype)
    base = f"{source.base}{f' in {kind}' if (kind := source.config.quantize) else ''}"
    return f"Wrote {options.out}: a state for {base}, in {dtype}{_sparsity_of(source)}."


def _pth(source: Source, options: ExportOptions) -> str:
    dtype = options.dtype or base_dtype(source)
    with new_file(options.out) as path:
        write_rwkv(path, source, dtype)
    name = source.config.title
    return f"Wrote {options.out}: {name} in {dtype}{_merge_of(source)}{_sparsity_of(source)}."


def _gguf(source: Source, options: ExportOptions) -> str:
    if find_spec("gguf") is None:
        raise GradgateError("GGUF needs the package gguf: install gradgate's extra gguf.")
    from gradgate.export.gguf_file import write_gguf

    text = text_side(source, tokenizer_for(source, options.tokenizer), options.chat_template)
    dtype = options.dtype or base_dtype(source)
    with new_file(options.out) as path:
        write_gguf(path, source, text, dtype)
    return f"Wrote {options.out}: GGUF in {dtype}{_merge_of(source)}."


def _lora_of(source: Source, origin: str) -> Lora:
    if source.config.lora is None:
        raise GradgateError(f"{origin} has no adapter; give --adapter, or another --format.")
    return source.config.lora


def _text_if_known(source: Source, options: ExportOptions) -> TextSide | None:
    if not (options.tokenizer or has_tokenizer(source)):
        return None
    return text_side(source, tokenizer_for(source, options.tokenizer), options.chat_template)


def _sparsity_of(source: Source) -> str:
    """The settings to give RWKV-X's own code, which does not read them from the file."""
    chunk, top_k = source.config.moba
    return f"; in RWKV-X, use chunks of {chunk} and moba_topk {top_k + 1}" if top_k else ""


def _merge_of(source: Source) -> str:
    config = source.config
    if config.lora:
        return f", with the adapter merged onto the {config.quantize or 'original'} base"
    return f", decoded from {config.quantize}" if config.quantize else ""
