"""LoRA adapters in PEFT's format: `adapter_config.json` and `adapter_model.safetensors`."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from gradgate.files import atomic_write, trying_to
from gradgate.formats.huggingface.hub import ADAPTER_CONFIG, Folder, split_revision
from gradgate.formats.huggingface.peft_config import (
    read_lora,
    refuse_features,
    target_modules,
    token_indices,
)
from gradgate.formats.huggingface.prefixes import (
    PEFT,
    is_carried,
    names_in,
    tuned_like,
    with_prefix_of,
)
from gradgate.formats.huggingface.saved_modules import (
    saved_module_names,
    saved_module_settings,
    with_saved_modules,
)
from gradgate.formats.record import Record
from gradgate.formats.safetensors_file import (
    RawTensor,
    StoredTensor,
    read_header,
    write_safetensors,
)
from gradgate.formats.weights import check_shapes
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Shape
from gradgate.oracle.spec.parameters import trainable_table

_WEIGHTS = "adapter_model.safetensors"
_PICKLED = "adapter_model.bin"

_MATRIX = re.compile(r"\.layers\.(\d{1,9})\.\w+\.(\w+)_proj\.lora_([AB])\.")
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
_SIZES = ("layers", "width", "query width", "key/value width", "feed-forward width")


@dataclass(frozen=True)
class Adapter:
    """A PEFT adapter. `record` is in the weights' metadata, as peft warns of new config keys."""

    folder: Folder
    fields: Fields
    tensors: dict[str, StoredTensor]
    record: Record

    @property
    def base(self) -> str | None:
        """The base model's path, or its name on the Hub with any revision."""
        base = self.fields.get("base_model_name_or_path", str)
        revision = self.fields.get("revision", str)
        return f"{base}@{revision}" if base and revision and not os.path.exists(base) else base  # noqa: PTH110

    def fitted_to(self, model: ModelConfig) -> tuple[ModelConfig, dict[str, Array]]:
        """The model with this adapter, and the adapter's weights in at least float32."""
        theirs = with_prefix_of(model, self.tensors)
        lora, tensors = read_lora(self.fields, theirs), self._without_idle(theirs)
        theirs, shapes, values = with_saved_modules(theirs, lora, self.fields, tensors)
        check_adapter_shapes(shapes, theirs, self.folder.name, self.base)
        config = tuned_like(model, theirs)
        names = names_in(config, theirs)
        weights = {ours: np.asarray(values[name]) for ours, name in names.items()}
        return config, {
            n: w.astype(np.float32) if w.itemsize < 4 else w for n, w in weights.items()
        }

    def _without_idle(self, model: ModelConfig) -> dict[str, StoredTensor]:
        """Leave out the matrices of modules that text does not reach, if they have learnt nothing.

        A list of target modules matches a tower's too, whose B training on text leaves at zero.
        """
        idle = {name for name in self.tensors if is_carried(model, name)}
        for name in sorted(idle):
            if not name.endswith("lora_A.weight") and self.tensors[name].floats().any():
                raise GradgateError(
                    f"{self.folder.name} has trained {name}, but gradgate adapts only the text "
                    "model; merge the adapter with peft, and give the result as the model."
                )
        return {name: tensor for name, tensor in self.tensors.items() if name not in idle}


def check_adapter_shapes(
    shapes: Mapping[str, Shape], config: ModelConfig, adapter: object, base: str | None = None
) -> None:
    """Refuse other `shapes` than the config's adapter has, if need be with both models' sizes."""
    table = trainable_table(config)
    needed, actual = _dimensions(shapes), _dimensions({n: p.shape for n, p in table.items()})
    if any(size != actual.get(name, size) for name, size in needed.items()):
        known = [name for name in _SIZES if name in needed and name in actual]
        made, given = (", ".join(f"{n} {sizes[n]}" for n in known) for sizes in (needed, actual))
        raise GradgateError(
            f"The adapter {adapter} was made for a model with {made}, but this one has {given}; "
            f"use its own base{f', {base}' if base else ''}."
        )
    check_shapes(shapes, table, adapter)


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
    return Adapter(folder, fields, tensors, Record.parse(metadata))


def write_adapter(
    folder: Path,
    config: ModelConfig,
    weights: Weights,
    base: str,
    base_digest: str | None = None,
    has_towers: bool = False,
) -> None:
    """Write a PEFT adapter. An earlier one's files are replaced only once both are written."""
    settings = _settings(config, base, has_towers)
    record = Record(config.moba, config.quantize, base_digest=base_digest)

    def read(name: str) -> Array:
        return np.ascontiguousarray(weights[name], np.float32)

    table = trainable_table(config)
    names = {name: name for name in table if name.startswith(PEFT)} | saved_module_names(config)
    tensors = {
        theirs: RawTensor.of(table[name].shape, np.dtype(np.float32), partial(read, name))
        for theirs, name in sorted(names.items())
    }
    with trying_to(f"make the folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / ADAPTER_CONFIG) as description:
        description.write(f"{json.dumps(settings, indent=2)}\n".encode())
        description.flush()
        with atomic_write(folder / _WEIGHTS) as file:
            write_safetensors(file, tensors, record.metadata)


def _settings(config: ModelConfig, base: str, has_towers: bool) -> dict[str, object]:
    """The content of adapter_config.json."""
    if (lora := config.lora) is None:
        raise ValueError("The model has no adapter.")
    name, revision = split_revision(base)
    optional = saved_module_settings(config)
    optional |= {"revision": revision, "trainable_token_indices": token_indices(config)}
    return {
        "peft_type": "LORA",
        "task_type": config.peft_task,
        "base_model_name_or_path": name,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        "use_rslora": lora.rank_stabilized,
        "target_modules": target_modules(config, has_towers),
        "lora_dropout": lora.dropout,
        "bias": "none",
        "inference_mode": True,
        **{key: value for key, value in optional.items() if value},
    }


def _dimensions(shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The sizes of the base model that follow from an adapter's shapes."""
    sizes: dict[str, int] = {}
    for name, shape in sorted(shapes.items()):
        if (match := _MATRIX.search(name)) and match[2] in _DIMENSIONS and len(shape) == 2:
            sizes["layers"] = max(sizes.get("layers", 0), int(match[1]) + 1)
            axis = "BA".index(match[3])  # B is (outputs, rank) and A is (rank, inputs)
            sizes.setdefault(_DIMENSIONS[match[2]][axis], shape[axis])
    return sizes
