"""Reading a model from a file or a folder of any format, with the base that it refers to."""

import os
from dataclasses import replace
from pathlib import Path
from typing import cast

from gradgate.files import first_bytes
from gradgate.formats.entrenar import ENTRENAR_PREFIX
from gradgate.formats.huggingface.adapter import read_adapter
from gradgate.formats.huggingface.hub import ADAPTER_CONFIG, CONFIG, Folder, HubFile, split_revision
from gradgate.formats.huggingface.model import (
    TOKENIZER,
    StoredModel,
    holds_weights,
    read_model,
    read_model_files,
)
from gradgate.formats.huggingface.prefixes import tuned_like
from gradgate.formats.native.checkpoint import HDF5_MAGIC, Checkpoint, read_checkpoint
from gradgate.formats.native.run_folder import BASE
from gradgate.formats.rwkv.fla import read_fla_model
from gradgate.formats.rwkv.fla_config import FLA_CONFIG, is_fla, read_fla_config
from gradgate.formats.rwkv.pth import LEGACY_MAGIC, ZIP_MAGIC, read_pth
from gradgate.formats.rwkv.state_dict import check_weights, infer_config
from gradgate.formats.weights import LazyWeights, finite
from gradgate.models.adapters import SavedAdapter, from_peft
from gradgate.models.digest import Digest
from gradgate.models.locations import is_gone, locate
from gradgate.models.source import Source, adapted, with_embeddings_for
from gradgate.oracle.spec.arrays import Weights
from gradgate.oracle.spec.config import ModelConfig, Part
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.families import read_config
from gradgate.oracle.spec.nf4 import StoredWeights


class MissingBaseError(GradgateError):
    """The error for an adapter or a checkpoint whose base model is not there."""


def read_location(place: Path | Folder | HubFile, as_base: bool = False) -> Source:
    """Read a model. With `as_base` no further base is followed, so references cannot loop."""
    if isinstance(place, Path):
        return _read_file(place, as_base)
    if isinstance(place, HubFile):
        return replace(_read_file(place.path, as_base=True), base=place.address)
    whole = CONFIG in place and (ADAPTER_CONFIG not in place or holds_weights(place))
    if ADAPTER_CONFIG in place and not as_base:
        adapter = from_peft(read_adapter(place))
        base = _base_in_or_beside(place, adapter) if whole else _base_of(place, adapter)
        base = replace(base, checkpoint=None)  # which would stand for it without the adapter
        return adapted(base, adapter)
    if not whole:
        raise GradgateError(
            f"{place.name} holds no checkpoint (step-N.h5) and no Hugging Face model ({CONFIG})."
        )
    return _read_folder(place)


def read_base(location: str) -> Source:
    return read_location(locate(location), as_base=True)


def config_of(folder: Folder) -> ModelConfig:
    """Read a Hugging Face folder's config.json, and none of its weights."""
    fields = folder.fields(CONFIG)
    return read_fla_config(fields) if is_fla(fields) else read_config(fields)


def _read_folder(folder: Folder) -> Source:
    is_rwkv = is_fla(folder.fields(CONFIG))
    stored = StoredModel(*read_fla_model(folder), {}) if is_rwkv else read_model(folder)
    return replace(
        described(folder, stored.config, stored.weights),
        dtype=stored.dtype,
        base=folder.address,
        digest=Digest(stored.config, stored.weights, sorted(folder.path.glob("*.safetensors*"))),
        carried=stored.carried,
    )


def described(folder: Folder, config: ModelConfig, weights: StoredWeights) -> Source:
    """A Source of the config and weights, with the folder's tokenizer and config files."""
    model_files = read_model_files(folder)
    if is_fla(folder.fields(CONFIG)):
        model_files[FLA_CONFIG] = model_files.pop(CONFIG)
    return Source(config, weights, model_files.pop(TOKENIZER, None), model_files=model_files)


def _read_file(path: Path, as_base: bool) -> Source:
    """Read a checkpoint or a `.pth`, told apart by the first bytes, whatever the name."""
    start = first_bytes(path)
    if start.startswith(HDF5_MAGIC):
        return _from_checkpoint(read_checkpoint(path), path, as_base)
    if start.startswith(ZIP_MAGIC):
        return _from_pth(path)

    if not start:
        raise GradgateError(f"{path} is empty.")
    if start.startswith(LEGACY_MAGIC):
        raise GradgateError(f"{path} is in the format of PyTorch before 1.6; save it again.")
    if path.name.startswith(ENTRENAR_PREFIX):
        raise GradgateError(f"{path} does not name its base; give it as that model's adapter.")
    if path.suffix in (".safetensors", ".json"):
        raise GradgateError(f"{path} is one file of a Hugging Face model; give its folder.")
    raise GradgateError(f"{path} is neither a PyTorch .pth file nor a gradgate checkpoint.")


def _from_pth(path: Path) -> Source:
    stored = read_pth(path)
    config = infer_config(stored.shapes, path)
    check_weights(stored.shapes, config, path)
    model_files = dict(stored.record.texts)
    return Source(
        config.with_moba(*stored.record.attention),
        stored.weights,
        model_files.pop(TOKENIZER, None),
        model_files=model_files,
        base=str(path.resolve()),
        digest=Digest(config, stored.weights, [path]),
        dtype=stored.dtypes[config.head],
    )


def _from_checkpoint(saved: Checkpoint, path: Path, as_base: bool) -> Source:
    state: Part | None = "state" if saved.config.has_state else None
    config = replace(saved.config, segment=0, train_only=state)  # the rest was that run's choice
    found = Source(config, saved.weights, saved.tokenizer, saved.seq_len, saved.model_files)
    found = replace(found, checkpoint=path.resolve(), carried=saved.carried)
    if saved.base is None:
        if config.is_recurrent:  # the others are checked as they are read
            tensors = cast(Weights, saved.weights).items()
            check_weights({n: finite(t, n, path).shape for n, t in tensors}, config, path)
        return replace(
            found, base=str(path.resolve()), digest=Digest(config, saved.weights, [path])
        )
    if as_base:
        raise GradgateError(f"{path} holds only an adapter.")

    remedy = f"give that model with {path} as its adapter"
    base = _verified_base(saved.base, saved.base_digest, path.resolve().parent, path, remedy)
    if not _is_tuned_from(config, base.config):
        raise _replaced(saved.base, path, remedy)
    weights = LazyWeights.joined(with_embeddings_for(base, config).weights, saved.weights)
    found = replace(found, weights=weights, carried=base.carried)
    return replace(found, base=base.base, digest=base.digest, dtype=base.dtype)


def _is_tuned_from(config: ModelConfig, base: ModelConfig) -> bool:
    if config.lora and (config.lora.tokens or config.lora.saved_modules):
        base = replace(tuned_like(base, config), lora=None)
    plain = replace(config, lora=None, frozen=False, train_only=None)
    if any(plain.moba):
        plain = plain.with_moba(*base.moba)
    return plain == replace(base, quantize=base.quantize or config.quantize)


def _base_of(folder: Folder, adapter: SavedAdapter) -> Source:
    remedy = f"give its base as the model and {folder.name} as the adapter"
    if not adapter.base:
        raise GradgateError(f"{folder.name} is only an adapter; {remedy}.")
    run = folder.path.resolve().parent
    return _verified_base(adapter.base, adapter.base_digest, run, folder.name, remedy)


def _base_in_or_beside(folder: Folder, adapter: SavedAdapter) -> Source:
    """The base for an adapter that lies beside weights, into which it may be merged already.

    That is those weights if they are known to be its base, and otherwise the model that it names.
    """
    if adapter.base_digest:
        if _has_digest(own := _read_folder(folder), adapter.base_digest):
            return own
    elif adapter.base and _is_same_place(adapter.base, folder):
        return _read_folder(folder)
    if not adapter.base or is_gone(adapter.base) or _is_same_place(adapter.base, folder):
        raise GradgateError(
            f"{folder.name} holds both weights and an adapter, which may be merged into them "
            f"already; move {ADAPTER_CONFIG} and its safetensors to a folder of their own, and "
            "give that as the adapter only if it is not."
        )
    return _base_of(folder, adapter)


def _is_same_place(location: str, folder: Folder) -> bool:
    name = split_revision(location)[0]
    return split_revision(folder.address)[0] in (name, os.path.realpath(name))


def _verified_base(
    location: str, digest: str | None, run: Path, user: object, remedy: str
) -> Source:
    """Read the base from the `run`'s own copy or else from `location`, and check its digest."""
    kept = run / BASE
    if digest and kept.is_file() and _has_digest(base := read_base(str(kept)), digest):
        return base
    if is_gone(location):
        raise MissingBaseError(f"{user} needs the model {location}, which is not there; {remedy}.")
    try:
        base = read_base(location)
    except GradgateError as error:
        raise GradgateError(f"{user} needs the model {location}: {error} Or {remedy}.") from None
    if digest and not _has_digest(base, digest):
        raise _replaced(location, user, remedy)
    return base


def _has_digest(base: Source, digest: str) -> bool:
    return base.digest is not None and base.digest.matches(digest)


def _replaced(location: str, user: object, remedy: str) -> GradgateError:
    return GradgateError(
        f"{location} is no longer the model that {user} was trained on; put that back, or {remedy}."
    )
