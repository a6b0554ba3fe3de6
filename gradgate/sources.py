"""Finding and reading a model: from Hugging Face, a `.pth` file, a checkpoint or a run's folder."""

import hashlib
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast, get_args

import numpy as np

from gradgate.files import refuse_lfs_pointer, trying_to
from gradgate.formats.adapter import Adapter, read_adapter
from gradgate.formats.checkpoint import HDF5_MAGIC, Checkpoint, read_checkpoint
from gradgate.formats.hf_config import read_config
from gradgate.formats.hf_model import TOKENIZER, holds_weights, read_companions, read_model
from gradgate.formats.hub import ADAPTER_CONFIG, CONFIG, Folder, is_hub_name, open_repository
from gradgate.formats.pth import LEGACY_MAGIC, ZIP_MAGIC, read_pth
from gradgate.formats.run_folder import ADAPTER, checkpoints_in
from gradgate.formats.state_dict import check_weights, infer_config
from gradgate.formats.weights import LazyWeights
from oracle.spec.arrays import Array, Weights
from oracle.spec.config import ModelConfig, RwkvConfig
from oracle.spec.errors import GradgateError, check_choice
from oracle.spec.nf4 import Nf4, StoredWeights
from oracle.spec.parameters import parameter_table
from oracle.spec.transformer import Quantization, TransformerConfig

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    """A model and all its tensors, the adapter's included. A transformer's are read on request.

    `companions` are the texts of config.json, tokenizer_config.json and the like, by file name.
    `base` is where a transformer's own weights are: an absolute path, or a name on the Hub.
    `base_digest` tells that model from others of its size. A LoRA checkpoint stores both.
    """

    config: ModelConfig
    weights: StoredWeights
    tokenizer: str | None = None
    seq_len: int | None = None
    companions: Mapping[str, str] = field(default_factory=dict)
    base: str | None = None
    base_digest: str | None = None

    @property
    def unused(self) -> dict[str, Array]:
        """The tensors that the forward pass never reads. Engines drop them, so others keep them."""
        table = parameter_table(self.config)
        return {name: np.asarray(self.weights[name]) for name in self.weights if name not in table}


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
    extra = None if adapter is None else read_adapter(_adapter_folder(adapter))
    with trying_to(f"read {source}"):
        found = _read(_locate(source))

    if isinstance(found.config, RwkvConfig):
        if extra or quantize:
            raise GradgateError(
                f"{source} is an RWKV model, and only transformers take "
                f"{'an adapter' if extra else 'quantize'}."
            )
        return replace(found, config=with_attention(found.config, chunk, top_k))
    with_attention(found.config, chunk, top_k)
    found = _quantized(found, quantize)
    return found if extra is None else _adapted(found, extra)


def read_description(source: Location) -> Source:
    """For work on text alone. A Hugging Face model's weights are neither fetched nor needed."""
    with trying_to(f"read {source}"):
        place = _locate(source)
        if isinstance(place, Path) or CONFIG not in place or ADAPTER_CONFIG in place:
            return _read(place)
        return _described(place, read_config(place.fields(CONFIG)), {})


def with_attention(config: ModelConfig, chunk: int | None, top_k: int | None) -> ModelConfig:
    """Override those of MoBA's two settings that are given."""
    if isinstance(config, RwkvConfig):
        return replace(
            config,
            chunk=config.chunk if chunk is None else chunk,
            top_k=config.top_k if top_k is None else top_k,
        )
    if chunk is not None or top_k is not None:
        raise GradgateError(
            f"chunk and top_k set RWKV-X's sparse attention, so a {config.family} takes neither."
        )
    return config


def _locate(source: Location) -> Path | Folder:
    """A model's file, or its folder of Hugging Face files. What is here comes before the Hub."""
    path = Path(source)
    if not os.path.exists(source):  # noqa: PTH110, as a Path takes "" for "."
        if is_hub_name(name := os.fspath(source)):
            return open_repository(name)
        raise GradgateError(
            f"{source} does not exist; a model is a Hugging Face folder, a name such as "
            "Qwen/Qwen3-4B, a .pth file, a checkpoint or a run's folder."
        )
    if not path.is_dir():
        return path
    saved = checkpoints_in(path)
    return saved[-1] if saved else Folder(path)


def _adapter_folder(adapter: Location) -> Folder:
    """A run's folder stands for the adapter in it."""
    path = Path(adapter)
    with trying_to(f"read {adapter}"):
        if path.is_dir():
            inner = Folder(path / ADAPTER)
            return inner if ADAPTER_CONFIG in inner and checkpoints_in(path) else Folder(path)
        if path.exists():
            raise GradgateError(f"{adapter} is a file; give the folder with {ADAPTER_CONFIG}.")
    if is_hub_name(name := os.fspath(adapter)):
        return open_repository(name)
    raise GradgateError(f"The adapter {adapter} does not exist; give its folder or its Hub name.")


def _read(place: Path | Folder, as_base: bool = False) -> Source:
    """A base is read without following it further, so references cannot form a loop."""
    if isinstance(place, Path):
        return _read_file(place, as_base)
    whole = CONFIG in place and (ADAPTER_CONFIG not in place or holds_weights(place))
    if ADAPTER_CONFIG in place and not as_base:
        adapter = read_adapter(place)
        base = _read_folder(place) if whole else _base_of(adapter)
        texts = {name: text for name, text in read_companions(place).items() if name != CONFIG}
        tokenizer = texts.pop(TOKENIZER, base.tokenizer)
        base = replace(base, tokenizer=tokenizer, companions={**base.companions, **texts})
        return _adapted(_quantized(base, adapter.quantize), adapter)
    if not whole:
        raise GradgateError(
            f"{place.name} holds no checkpoint (step-N.h5) and no Hugging Face model ({CONFIG})."
        )
    return _read_folder(place)


def _read_folder(folder: Folder) -> Source:
    config, weights = read_model(folder)
    found = _described(folder, config, weights)
    return replace(found, base=folder.address, base_digest=_digest(config, weights))


def _described(folder: Folder, config: TransformerConfig, weights: StoredWeights) -> Source:
    companions = read_companions(folder)
    return Source(config, weights, companions.pop(TOKENIZER, None), companions=companions)


def _read_file(path: Path, as_base: bool) -> Source:
    """Go by a file's first bytes, whatever its name."""
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(HDF5_MAGIC):
        return _from_checkpoint(read_checkpoint(path), path, as_base)
    if start.startswith(ZIP_MAGIC):
        weights = read_pth(path)
        check_weights(weights, config := infer_config(weights, path), path)
        return Source(config, weights)

    if not start:
        raise GradgateError(f"{path} is empty.")
    if start.startswith(LEGACY_MAGIC):
        raise GradgateError(f"{path} is in the format of PyTorch before 1.6; save it again.")
    if path.suffix in (".safetensors", ".json"):
        raise GradgateError(f"{path} is one file of a Hugging Face model; give its folder.")
    raise GradgateError(f"{path} is neither a PyTorch .pth file nor a gradgate checkpoint.")


def _from_checkpoint(saved: Checkpoint, path: Path, as_base: bool) -> Source:
    config = saved.config
    found = Source(config, saved.weights, saved.tokenizer, saved.seq_len, saved.companions)
    if isinstance(config, RwkvConfig):
        check_weights(cast(Weights, saved.weights), config, path)
        return found
    if saved.base is None:
        return replace(found, base=str(path.resolve()), base_digest=_digest(config, saved.weights))
    if as_base:
        raise GradgateError(f"{path} holds only an adapter.")

    remedy = f"give that model with {path.parent / ADAPTER} as its adapter"
    base = _read_base(saved.base, path, remedy)
    stored = _transformer(base)
    plain = replace(config, lora=None, frozen=False)
    if plain != replace(stored, quantize=stored.quantize or config.quantize) or (
        saved.base_digest not in (None, base.base_digest)
    ):
        raise GradgateError(
            f"{saved.base} is no longer the model that {path} was trained on; put that back, or "
            f"{remedy}."
        )
    weights = LazyWeights.joined(base.weights, saved.weights)
    return replace(found, weights=weights, base=base.base, base_digest=base.base_digest)


def _base_of(adapter: Adapter) -> Source:
    remedy = f"give its base as the model and {adapter.folder.name} as the adapter"
    if not adapter.base or adapter.fields.get("revision", str, "main") != "main":
        raise GradgateError(f"{adapter.folder.name} is only an adapter; {remedy}.")
    return _read_base(adapter.base, adapter.folder.name, remedy)


def _read_base(base: str, user: object, remedy: str) -> Source:
    if not (os.path.exists(base) or is_hub_name(base)):  # noqa: PTH110, as Path's can raise
        raise GradgateError(f"{user} needs the model {base}, which is not there; {remedy}.")
    try:
        found = _read(_locate(base), as_base=True)
    except GradgateError as error:
        raise GradgateError(f"{user} needs the model {base}: {error}") from None
    if isinstance(found.config, RwkvConfig):
        raise GradgateError(f"{user} needs a transformer, but {base} is an RWKV model; {remedy}.")
    return found


def _quantized(source: Source, quantize: str | None) -> Source:
    """Matrices that are stored in 4 bits stay as they are."""
    config = _transformer(source)
    if quantize in (None, config.quantize):
        return source
    first = next((name for name, p in parameter_table(config).items() if p.quantized), None)
    if first and isinstance(source.weights[first], Nf4):
        warnings.warn(f"{source.base} is already {config.quantize}, and stays so.", stacklevel=2)
        return source
    return replace(source, config=replace(config, quantize=cast(Quantization, quantize)))


def _adapted(source: Source, adapter: Adapter) -> Source:
    """The adapter takes the place of one that the source has."""
    config, weights = adapter.fitted_to(_transformer(source))
    if adapter.quantize and not config.quantize:
        warnings.warn(
            f"{adapter.folder.name} was trained on a 4-bit base; quantize to {adapter.quantize} "
            "for the results of its training.",
            stacklevel=2,
        )
    joined = LazyWeights.joined(source.weights, weights)
    return replace(source, config=config, weights=joined.only(parameter_table(config)))


def _transformer(source: Source) -> TransformerConfig:
    assert isinstance(source.config, TransformerConfig)
    return source.config


def _digest(config: TransformerConfig, weights: StoredWeights) -> str:
    """Of two small tensors that any further training changes, or merging of an adapter."""
    digest = hashlib.sha256()
    for name in ("model.norm.weight", f"{config.layer_prefixes[-1]}self_attn.v_proj.weight"):
        tensor = weights[name]
        digest.update((tensor.packed if isinstance(tensor, Nf4) else tensor.astype("<f4")).data)
    return digest.hexdigest()
