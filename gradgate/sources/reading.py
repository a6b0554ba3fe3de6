"""Reading whichever kind of model lies in a place, and the base that it refers to."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import cast

from gradgate.files import first_bytes
from gradgate.formats.adapter import Adapter, read_adapter
from gradgate.formats.checkpoint import HDF5_MAGIC, Checkpoint, read_checkpoint
from gradgate.formats.entrenar import ENTRENAR_PREFIX
from gradgate.formats.hf_model import TOKENIZER, holds_weights, read_companions, read_model
from gradgate.formats.hub import ADAPTER_CONFIG, CONFIG, Folder
from gradgate.formats.pth import LEGACY_MAGIC, ZIP_MAGIC, read_pth
from gradgate.formats.state_dict import check_weights, infer_config
from gradgate.formats.weights import LazyWeights, finite
from gradgate.sources.places import is_gone, locate
from gradgate.sources.source import Source, adapted, quantized
from gradgate.sources.tunings import from_peft
from oracle.spec.arrays import Weights
from oracle.spec.config import ModelConfig, RwkvConfig
from oracle.spec.errors import GradgateError
from oracle.spec.nf4 import Nf4, StoredWeights
from oracle.spec.transformer import TransformerConfig


class MissingBaseError(GradgateError):
    """The model to which an adapter or a checkpoint refers is not there."""


def read_place(place: Path | Folder, as_base: bool = False) -> Source:
    """A base is read without following it further, so references cannot form a loop."""
    if isinstance(place, Path):
        return _read_file(place, as_base)
    whole = CONFIG in place and (ADAPTER_CONFIG not in place or holds_weights(place))
    if ADAPTER_CONFIG in place and not as_base:
        adapter = read_adapter(place)
        base = _read_folder(place) if whole else _base_of(adapter)
        base = replace(base, checkpoint=None)  # which would stand for it without the adapter
        return adapted(quantized(base, adapter.quantize), from_peft(adapter))
    if not whole:
        raise GradgateError(
            f"{place.name} holds no checkpoint (step-N.h5) and no Hugging Face model ({CONFIG})."
        )
    return _read_folder(place)


def _read_folder(folder: Folder) -> Source:
    config, weights, dtype = read_model(folder)
    found = replace(described(folder, config, weights), dtype=dtype)
    return replace(found, base=folder.address, base_digest=_digest(config, weights))


def described(folder: Folder, config: TransformerConfig, weights: StoredWeights) -> Source:
    """With the folder's tokenizer and other small files."""
    companions = read_companions(folder)
    return Source(config, weights, companions.pop(TOKENIZER, None), companions=companions)


def _read_file(path: Path, as_base: bool) -> Source:
    """Go by a file's first bytes, whatever its name."""
    start = first_bytes(path)
    if start.startswith(HDF5_MAGIC):
        return _from_checkpoint(read_checkpoint(path), path, as_base)
    if start.startswith(ZIP_MAGIC):
        stored = read_pth(path)
        config = infer_config(stored.shapes, path)
        check_weights(stored.shapes, config, path)
        found = Source(config, stored.weights, dtype=stored.dtypes[config.head])
        return replace(found, base=str(path.resolve()), base_digest=_digest(config, found.weights))

    if not start:
        raise GradgateError(f"{path} is empty.")
    if start.startswith(LEGACY_MAGIC):
        raise GradgateError(f"{path} is in the format of PyTorch before 1.6; save it again.")
    if path.name.startswith(ENTRENAR_PREFIX):
        raise GradgateError(f"{path} does not name its base; give it as that model's adapter.")
    if path.suffix in (".safetensors", ".json"):
        raise GradgateError(f"{path} is one file of a Hugging Face model; give its folder.")
    raise GradgateError(f"{path} is neither a PyTorch .pth file nor a gradgate checkpoint.")


def _from_checkpoint(saved: Checkpoint, path: Path, as_base: bool) -> Source:
    config = saved.config
    if isinstance(config, RwkvConfig):  # how it was trained has no say in what follows
        config = replace(config, segment=0, train_only="state" if config.has_state else None)
    found = Source(config, saved.weights, saved.tokenizer, saved.seq_len, saved.companions)
    found = replace(found, checkpoint=path.resolve())
    if saved.base is None:
        if isinstance(config, RwkvConfig):
            tensors = cast(Weights, saved.weights).items()
            check_weights({n: finite(t, n, path).shape for n, t in tensors}, config, path)
        return replace(found, base=str(path.resolve()), base_digest=_digest(config, saved.weights))
    if as_base:
        raise GradgateError(f"{path} holds only an adapter.")

    remedy = f"give that model with {path} as its adapter"
    base = _read_base(saved.base, path, remedy)
    if not _is_tuned_from(config, base.config) or saved.base_digest not in (None, base.base_digest):
        raise GradgateError(
            f"{saved.base} is no longer the model that {path} was trained on; put that back, or "
            f"{remedy}."
        )
    weights = LazyWeights.joined(base.weights, saved.weights)
    return replace(
        found, weights=weights, base=base.base, base_digest=base.base_digest, dtype=base.dtype
    )


def _is_tuned_from(config: ModelConfig, base: ModelConfig) -> bool:
    plain = replace(config, lora=None, frozen=False)
    if isinstance(plain, RwkvConfig) and isinstance(base, RwkvConfig):
        plain = replace(plain, train_only=None, chunk=base.chunk, top_k=base.top_k)
    return plain == replace(base, quantize=base.quantize or config.quantize)


def _base_of(adapter: Adapter) -> Source:
    remedy = f"give its base as the model and {adapter.folder.name} as the adapter"
    if not adapter.base or adapter.fields.get("revision", str, "main") != "main":
        raise GradgateError(f"{adapter.folder.name} is only an adapter; {remedy}.")
    return _read_base(adapter.base, adapter.folder.name, remedy)


def _read_base(base: str, user: object, remedy: str) -> Source:
    if is_gone(base):
        raise MissingBaseError(f"{user} needs the model {base}, which is not there; {remedy}.")
    try:
        return read_place(locate(base), as_base=True)
    except GradgateError as error:
        raise GradgateError(f"{user} needs the model {base}: {error}") from None


def _digest(config: ModelConfig, weights: StoredWeights) -> str:
    """Of two small tensors that any further training changes, or merging of an adapter."""
    digest = hashlib.sha256()
    norm = f"{config.prefix}ln_out" if isinstance(config, RwkvConfig) else "model.norm"
    for name in (f"{norm}.weight", f"{config.layer_prefixes[-1]}{config.projections['v']}.weight"):
        tensor = weights[name]
        digest.update((tensor.packed if isinstance(tensor, Nf4) else tensor.astype("<f4")).data)
    return digest.hexdigest()
