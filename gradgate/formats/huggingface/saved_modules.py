"""The embedding and the head in a PEFT adapter: `modules_to_save`, and resized vocabularies.

peft also stores both matrices whenever the vocabulary was resized, trained or not, and then stores
some of them several times.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from gradgate.formats.huggingface.prefixes import PEFT
from gradgate.formats.safetensors_file import StoredTensor
from gradgate.formats.weights import LazyWeights
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.lora import SAVED_MODULES, Lora, SavedModule, token_rows_name

MODULES, TYING = "modules_to_save", "ensure_weight_tying"


def saved_module_settings(config: ModelConfig) -> dict[str, object]:
    """What adapter_config.json says of the matrices that are trained whole."""
    modules = [_module(x).rpartition(".")[2] for x in config.untied().saved_modules.values()]
    return {MODULES: modules, TYING: bool(modules) and config.is_tied}


def saved_module_names(config: ModelConfig) -> dict[str, str]:
    """Our name for each of those matrices, by peft's. It stores a tied one under both names."""
    return {PEFT + _matrices(config)[role]: name for role, name in config.saved_modules.items()}


def with_saved_modules(
    model: ModelConfig, lora: Lora, fields: Fields, tensors: Mapping[str, StoredTensor]
) -> tuple[ModelConfig, dict[str, tuple[int, ...]], LazyWeights]:
    """The model with this adapter, and the shapes and values of its tensors under our names.

    Token rows beside a whole matrix are written into it.
    """
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    readers = {name: tensor.floats for name, tensor in tensors.items()}
    listed, matrices = _listed(fields, model), _matrices(model)
    if listed and lora.tokens and model.is_tied:
        fields.refuse(MODULES, "gradgate does not take that beside the token rows of a tied model")
    if listed and not fields.get(TYING, bool, False):
        model = model.untied()  # as peft trains a copy of each
    whole: dict[SavedModule, StoredTensor] = {}
    for role, matrix in matrices.items():
        module = PEFT + _module(matrix)
        names = [f"{module}.weight", f"{module}.token_adapter.base_layer.weight"]
        if stored := next((tensors[name] for name in names if name in tensors), None):
            whole[role], rows = stored, tensors.get(token_rows_name(matrix))
            if rows and not _fits(rows, stored, lora.tokens):
                fields.refuse("trainable_token_indices", f"{matrix} has no such rows")
            for name in tensors:
                if name.startswith(f"{module}.") and ".lora_" not in name:
                    del shapes[name], readers[name]
            if role == "embedding" or not model.is_tied:
                shapes[matrix] = stored.shape
                readers[matrix] = partial(_with_rows, stored, lora.tokens, rows)
    saved = tuple(role for role in SAVED_MODULES if role in whole or role in listed)
    if saved:
        lora = replace(lora, saved_modules=SAVED_MODULES if model.is_tied else saved, tokens=())
    return model.with_adapter(lora, shapes), shapes, LazyWeights(readers)


def _fits(rows: StoredTensor, matrix: StoredTensor, tokens: tuple[int, ...]) -> bool:
    has_shape = len(matrix.shape) == 2 and rows.shape == (len(tokens), matrix.shape[1])
    return has_shape and all(token < matrix.shape[0] for token in tokens)


def _with_rows(matrix: StoredTensor, tokens: tuple[int, ...], rows: StoredTensor | None) -> Array:
    values = np.array(matrix.floats(), np.float32)
    if rows:
        values[list(tokens)] = rows.floats()
    return values


def _listed(fields: Fields, model: ModelConfig) -> list[SavedModule]:
    """The roles among `modules_to_save`, whose entries give how the modules' names end."""
    modules = {role: _module(matrix) for role, matrix in _matrices(model).items()}
    entries = tuple(map(str, fields.get(MODULES, list, [])))
    if not all(any(module.endswith(x) for module in modules.values()) for x in entries):
        fields.refuse(MODULES, "beside an adapter gradgate trains only the embedding and the head")
    return [role for role, module in modules.items() if module.endswith(entries)]


def _matrices(config: ModelConfig) -> dict[SavedModule, str]:
    return {role: getattr(config.untied(), role) for role in SAVED_MODULES}


def _module(matrix: str) -> str:
    return matrix.removesuffix(".weight")
