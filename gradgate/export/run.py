"""Exporting a model. What a format cannot hold is refused before anything is written."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from gradgate.export.destination import new_file, new_folder
from gradgate.export.dtypes import base_dtype
from gradgate.export.entrenar import as_entrenar
from gradgate.export.fla import write_fla_folder
from gradgate.export.hugging_face import write_folder
from gradgate.export.llama_quantize import check_llama_quantize, quantizing
from gradgate.export.model_card import CARD, model_card
from gradgate.export.modelfile import MODELFILE, modelfile
from gradgate.export.options import ExportOptions
from gradgate.export.peft_folder import write_peft_folder
from gradgate.export.pushing import check_push, push
from gradgate.export.run_record import record_of
from gradgate.export.rwkv import write_rwkv, write_state
from gradgate.export.text_side import TextSide, text_side
from gradgate.formats.entrenar import write_entrenar
from gradgate.formats.huggingface.hub import ADAPTER_CONFIG, CONFIG
from gradgate.formats.native.public_options import repository_of
from gradgate.models import Source
from gradgate.models.source import quantized
from gradgate.oracle.spec.arrays import Weights
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.lora import Lora
from gradgate.tokenization.tokenizer import has_tokenizer, tokenizer_for


@dataclass(frozen=True)
class _Export:
    """A file to write, or a folder if it has a `last` file. Its `texts` go in or beside it.

    `summary` says what it is. {} stands there for its base, whose path the card must not have.
    """

    path: Path
    write: Callable[[Path], None]
    summary: str
    last: str | None = None
    texts: Mapping[str, str] = field(default_factory=dict)


def check_export(options: ExportOptions) -> None:
    """Refuse what cannot work with any model, so that none need be read first."""
    if options.checked_format() == "gguf" and find_spec("gguf") is None:
        raise GradgateError("GGUF needs the package gguf: install gradgate's extra gguf.")
    if options.needs_llama_quantize:
        check_llama_quantize(str(options.dtype))
    if options.push:
        check_push(options.push, options.public)


def export_model(source: Source, options: ExportOptions, origin: str) -> str:
    """Write the model, and return a line that says so. `origin` names its adapter, or else it."""
    chosen, source = options.checked_format(), _with_base(source, options)
    if refusal := source.config.export_refusal(chosen):
        raise GradgateError(refusal)
    record = record_of(source, origin)
    formats: dict[str, Callable[[Source, ExportOptions], _Export]]
    formats = {"hf": _hf, "pth": _pth, "gguf": partial(_gguf, record.system if record else None)}
    formats |= {"peft": partial(_peft, origin), "entrenar": partial(_entrenar, origin)}
    export = (_state if source.config.has_state else formats[chosen])(source, options)
    card = model_card(source, record, chosen, export.summary.format("its base"))
    files = _written(export, {CARD: card, **export.texts})
    line = f"Wrote {export.path}: {export.summary.format(source.base)}."
    if MODELFILE in files:
        line += f" Ollama takes {files[MODELFILE]}."
    if options.push:
        line += f" Pushed it to {push(files, options.push, options.public, export.path)}"
    return line


def _written(export: _Export, texts: Mapping[str, str]) -> dict[str, Path]:
    """Write the export -> its files, by the names that they take in a repository."""
    out = export.path
    if export.last:
        with new_folder(out, export.last) as folder:
            export.write(folder)
            for name, text in texts.items():
                (folder / name).write_bytes(text.encode())
            return {path.name: out / path.name for path in sorted(folder.iterdir())}
    beside = {name: out.with_name(f"{out.name}.{name}") for name in texts}
    with new_file(out, {beside[name]: text for name, text in texts.items()}) as path:
        export.write(path)
    return {out.name: out, **beside}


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


def _hf(source: Source, options: ExportOptions) -> _Export:
    text = _text_if_known(source, options)
    if text is None:
        warnings.warn("This model has no tokenizer, so the folder gets none.", stacklevel=2)
    writer = write_fla_folder if source.config.is_recurrent else write_folder
    dtype = options.dtype or base_dtype(source)
    write = partial(writer, source=source, text=text, dtype=dtype)
    summary = f"a Hugging Face model in {dtype}{_merge_of(source)}"
    return _Export(options.out, write, summary, last=CONFIG)


def _peft(origin: str, source: Source, options: ExportOptions) -> _Export:
    _lora_of(source, origin)
    if options.public and not repository_of(source.base):
        raise GradgateError(
            f"{ADAPTER_CONFIG} would publish the path {source.base}, where nobody else finds the "
            "base; push the merged model, or give the base by its name on the Hub."
        )
    weights, text = cast(Weights, source.weights), _text_if_known(source, options)
    write = partial(write_peft_folder, source=source, weights=weights, text=text)
    return _Export(options.out, write, "an adapter for {}, in PEFT's format", last=ADAPTER_CONFIG)


def _entrenar(origin: str, source: Source, options: ExportOptions) -> _Export:
    if (lora := _lora_of(source, origin)).tokens:
        raise GradgateError(
            "entrenar's file has no place for this adapter's token rows; export as peft, or train "
            "with --no-train-tokens and without --add-tokens."
        )
    saved = as_entrenar(source, lora, origin)
    out = options.out if options.out.suffix.lower() == ".json" else options.out / saved.file_name
    kept = "with Adam's moments" if saved.optimizer.updates else "with moments of zero"
    summary = f"entrenar's checkpoint, {kept}"
    return _Export(out, lambda path: write_entrenar(path, saved, source.config), summary)


def _state(source: Source, options: ExportOptions) -> _Export:
    if options.merge_onto:
        raise GradgateError("A state is not merged, so leave --merge-onto out.")
    dtype = options.dtype or "float32"
    write = partial(write_state, source=source, dtype=dtype)
    base = f"{{}} in {kind}" if (kind := source.config.quantize) else "{}"
    return _Export(options.out, write, f"a state for {base}, in {dtype}{_sparsity_of(source)}")


def _pth(source: Source, options: ExportOptions) -> _Export:
    dtype = options.dtype or base_dtype(source)
    write = partial(write_rwkv, source=source, dtype=dtype)
    summary = f"{source.config.title} in {dtype}{_merge_of(source)}{_sparsity_of(source)}"
    return _Export(options.out, write, summary)


def _gguf(system: str | None, source: Source, options: ExportOptions) -> _Export:
    from gradgate.export.gguf_file import write_gguf

    text = text_side(source, tokenizer_for(source, options.tokenizer), options.chat_template)
    dtype = options.dtype or base_dtype(source)

    def write(path: Path) -> None:
        if options.needs_llama_quantize:
            with quantizing(path, dtype) as dense:
                write_gguf(dense, source, text, base_dtype(source))
        else:
            write_gguf(path, source, text, dtype)

    if system and options.public:
        warnings.warn("A public Modelfile does not get the run's system prompt.", stacklevel=2)
        system = None
    for_ollama = modelfile(options.out.name, text, source.config.gguf_architecture, system)
    texts = {MODELFILE: for_ollama} if for_ollama else {}
    return _Export(options.out, write, f"GGUF in {dtype}{_merge_of(source)}", texts=texts)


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
