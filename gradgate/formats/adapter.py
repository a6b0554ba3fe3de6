"""LoRA adapters in PEFT's format: `adapter_config.json` and `adapter_model.safetensors`."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gradgate.files import atomic_write, trying_to
from gradgate.formats.hub import ADAPTER_CONFIG, Folder
from gradgate.formats.json_file import Fields
from gradgate.formats.peft_config import read_lora, refuse_features
from gradgate.formats.safetensors_file import StoredTensor, read_header, write_safetensors
from gradgate.formats.tokenizer_config import LEARNT_FALLBACK, TEMPLATE, Companions
from gradgate.formats.weights import check_shapes
from oracle.spec.arrays import Array, Weights
from oracle.spec.config import ModelConfig, RwkvConfig
from oracle.spec.errors import GradgateError
from oracle.spec.parameters import Shape, trainable_table
from oracle.spec.transformer import TransformerConfig

_WEIGHTS = "adapter_model.safetensors"
_PICKLED = "adapter_model.bin"
# Keys of the weights' metadata, since peft warns of any that it does not know in its config.
_QUANTIZE = "gradgate.quantize"
_ATTENTION = "gradgate.attention"  # RWKV-X's chunk and top_k

_MATRIX = re.compile(r"base_model\.model\.model\.layers\.(\d{1,9})\.\w+\.(\w+)_proj\.lora_([AB])\.")
# What each projection's outputs and inputs say about a model.
_DIMENSIONS = {
    "q": ("query width", "width"),
    "k": ("key/value width", "width"),
    "v": ("key/value width", "width"),
    "o": ("width", "query width"),
    "gate": ("feed-forward width", "width"),
    "up": ("feed-forward width", "width"),
    "down": ("width", "feed-forward width"),
}


@dataclass(frozen=True)
class Adapter:
    """`quantize` and `attention` are how its base was run in training, if gradgate wrote it."""

    folder: Folder
    fields: Fields
    tensors: dict[str, StoredTensor]
    quantize: str | None
    attention: tuple[int | None, int | None] = (None, None)

    @property
    def base(self) -> str | None:
        return self.fields.get("base_model_name_or_path", str)

    def fitted_to(self, model: ModelConfig) -> tuple[ModelConfig, dict[str, Array]]:
        """The model with this adapter, and the adapter's weights in at least float32."""
        found = {name: tensor.shape for name, tensor in self.tensors.items()}
        config = replace(model, lora=read_lora(self.fields, model))
        if isinstance(model, TransformerConfig):
            check_dimensions(found, model, self.folder.name, self.base)
        table = trainable_table(config)
        check_shapes(found, table, self.folder.name)
        weights = {name: self.tensors[name].floats() for name in table}
        return config, {
            n: w.astype(np.float32) if w.itemsize < 4 else w for n, w in weights.items()
        }


def check_dimensions(
    shapes: Mapping[str, Shape], model: TransformerConfig, adapter: object, base: str | None = None
) -> None:
    """Refuse an adapter whose `shapes` are for another model, with the sizes of both."""
    needed, actual = _dimensions(shapes), {"layers": model.layers, "width": model.width}
    for projection, names in _DIMENSIONS.items():
        actual |= zip(names, model.projection_shape(projection), strict=True)
    if any(size != actual[name] for name, size in needed.items()):
        known = [name for name in actual if name in needed]
        made, given = (", ".join(f"{n} {sizes[n]}" for n in known) for sizes in (needed, actual))
        raise GradgateError(
            f"The adapter {adapter} was made for a model with {made}, but this one has {given}; "
            f"use its own base{f', {base}' if base else ''}."
        )


def read_adapter(folder: Folder) -> Adapter:
    if ADAPTER_CONFIG not in folder:
        raise GradgateError(f"{folder.name} is not a PEFT adapter: it lacks {ADAPTER_CONFIG}.")
    fields = folder.fields(ADAPTER_CONFIG)
    refuse_features(fields)
    if _WEIGHTS not in folder and _PICKLED in folder:
        raise GradgateError(
            f"{folder.name} has only pickled weights ({_PICKLED}), which can run code; convert "
            "them to safetensors, as peft's save_pretrained does."
        )
    if _WEIGHTS not in folder:
        raise GradgateError(f"The adapter {folder.name} lacks {_WEIGHTS}.")
    tensors, metadata = read_header(folder.fetch(_WEIGHTS))
    sizes = re.fullmatch(r"(\d{1,9}) (\d{1,9})", metadata.get(_ATTENTION, ""))
    attention = (int(sizes[1]), int(sizes[2])) if sizes else (None, None)
    return Adapter(folder, fields, tensors, metadata.get(_QUANTIZE), attention)


def write_adapter(
    folder: Path,
    config: ModelConfig,
    weights: Weights,
    base: str,
    companions: Companions | None = None,
) -> None:
    """An earlier adapter's two files are replaced only once both new ones are written.

    Templates among the `companions` go beside them, since the base may have another or none.
    """
    settings = _settings(config, base)
    shapes = {name: parameter.shape for name, parameter in sorted(trainable_table(config).items())}

    def read(name: str) -> Array:
        return np.ascontiguousarray(weights[name], np.float32)

    with trying_to(f"make the folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    for name, text in (companions or {}).items():
        if name in (TEMPLATE, LEARNT_FALLBACK):
            with atomic_write(folder / name) as file:
                file.write(text.encode())
    with atomic_write(folder / ADAPTER_CONFIG) as description:
        description.write(f"{json.dumps(settings, indent=2)}\n".encode())
        description.flush()
        with atomic_write(folder / _WEIGHTS) as file:
            write_safetensors(file, shapes, np.dtype(np.float32), read, _metadata(config))


def _settings(config: ModelConfig, base: str) -> dict[str, object]:
    """The content of adapter_config.json."""
    if (lora := config.lora) is None:
        raise ValueError("The model has no adapter.")
    return {
        "peft_type": "LORA",
        "task_type": None if isinstance(config, RwkvConfig) else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        "use_rslora": lora.rank_stabilized,
        "target_modules": [
            re.sub(r".*\.(?=\w+_proj)", "", path)  # "q_proj", but RWKV's whole "att.key"
            for name, path in config.projections.items()
            if name in lora.targets
        ],
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }


def _metadata(config: ModelConfig) -> dict[str, str]:
    metadata = {}
    if isinstance(config, RwkvConfig) and config.attention_blocks:
        metadata[_ATTENTION] = f"{config.chunk} {config.top_k}"
    if config.quantize:
        metadata[_QUANTIZE] = config.quantize
    return metadata


def _dimensions(shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Those sizes of its base that an adapter's shapes give away."""
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if (match := _MATRIX.match(name)) and match[2] in _DIMENSIONS and len(shape) == 2:
            sizes["layers"] = max(sizes.get("layers", 0), int(match[1]) + 1)
            axis = "BA".index(match[3])  # B is (outputs, rank) and A is (rank, inputs)
            sizes.setdefault(_DIMENSIONS[match[2]][axis], shape[axis])
    return sizes
