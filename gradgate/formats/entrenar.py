"""entrenar's LoRA checkpoint: one JSON object with seven modules a layer, and Adam's moments."""

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradgate.formats.record import Record
from gradgate.formats.text import decoded
from gradgate.formats.weights import finite
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError, check_size
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.lora import Lora, adapter_names
from gradgate.oracle.spec.optimizers import OptimizerState

ENTRENAR_PREFIX = "lora-checkpoint-step"  # of its files' names

# entrenar's loader drops the file's alpha, and its evaluation applies this one, to two modules.
ALPHA = 32.0
_MODULES = TransformerConfig.projections
APPLIED = ("q", "v")

# A module's lists in the file's order: whether each holds weights or a moment, and of which matrix.
_LISTS = {
    "a": ("weights", "A"),
    "b": ("weights", "B"),
    "m_a": ("m", "A"),
    "v_a": ("v", "A"),
    "m_b": ("m", "B"),
    "v_b": ("v", "B"),
}


@dataclass(frozen=True)
class EntrenarCheckpoint:
    """An entrenar checkpoint in memory, with PEFT's names for its tensors.

    `moments.updates` is the file's `step`. `quantize` is how the base was quantised; it is stored
    under a key that entrenar ignores.
    """

    lora: Lora
    weights: Weights
    optimizer: OptimizerState
    loss: float
    quantize: str | None = None

    @property
    def file_name(self) -> str:
        return f"{ENTRENAR_PREFIX}{self.optimizer.updates}.json"


def write_entrenar(path: Path, saved: EntrenarCheckpoint, model: ModelConfig) -> None:
    """Write an adapter of all seven modules, rescaled to entrenar's alpha, a module at a time."""
    lora = saved.lora
    head = {
        "step": saved.optimizer.updates,
        "rank": lora.rank,
        "alpha": ALPHA,
        "loss": saved.loss,
        "hidden_size": model.width,
        "num_layers": model.layer_count,
        **Record(quantize=saved.quantize).metadata,
    }
    with path.open("w", encoding="ascii") as file:
        file.write(json.dumps(head, allow_nan=False)[:-1] + ', "layers": [')
        for number, layer in enumerate(model.layer_specs):
            modules = (f'\n"{x.target}": {_text(saved, x.module)}' for x in layer.linears)
            file.write((", {" if number else "{") + ",".join(modules) + "}")
        file.write("]}\n")
    _warn_of_unapplied(saved.weights)


def _warn_of_unapplied(weights: Weights) -> None:
    def has_learnt(path: str) -> bool:
        return any(w.any() for n, w in weights.items() if n.endswith(f"{path}.lora_B.weight"))

    if idle := [n for n, path in _MODULES.items() if n not in APPLIED and has_learnt(path)]:
        warnings.warn(
            f"entrenar applies only {' and '.join(APPLIED)}. The file holds {', '.join(idle)} too, "
            "but entrenar's results will lack what those learnt; train with --lora-targets "
            f"{','.join(APPLIED)} for it, or export as hf, which merges all.",
            stacklevel=3,
        )


def _text(saved: EntrenarCheckpoint, module: str) -> str:
    """Format one module as JSON. `json` would give each float32 the 17 digits of a float64."""
    a, b = adapter_names(module)
    parts = {"weights": saved.weights, **saved.optimizer.moments}
    # B takes over the rest of the scale. Its gradients shrink by as much, and A's stay the same.
    gain = saved.lora.scale / (ALPHA / saved.lora.rank)
    factors = {"b": gain, "m_b": 1 / gain, "v_b": 1 / gain / gain}
    lists = []
    for key, (part, matrix) in _LISTS.items():
        name = a if matrix == "A" else b
        with np.errstate(over="ignore"):
            restated = np.asarray(parts[part][name], np.float64) * factors.get(key, 1)
            values = finite(restated.astype(np.float32), name, "the adapter")
        numbers = ("%.9g," * values.size) % tuple(values.ravel().tolist())  # all of a float32
        lists.append(f'"{key}": [{numbers[:-1]}]')
    (rank, inputs), (outputs, _) = saved.weights[a].shape, saved.weights[b].shape
    return f'{{{", ".join(lists)}, "rank": {rank}, "in_dim": {inputs}, "out_dim": {outputs}}}'


def read_entrenar(path: Path) -> EntrenarCheckpoint:
    """Read a checkpoint and check that it is consistent. The caller checks it against a model."""
    fields = Fields.parse("".join(decoded(path)), str(path), _with_arrays)
    layers = fields.values.get("layers")
    if not isinstance(layers, list) or not layers:
        raise GradgateError(f"{path} is not an entrenar LoRA checkpoint: it has no list of layers.")
    with fields.blamed():
        lora = Lora(fields.need("rank", int), fields.need("alpha", float))
        check_size("step", step := fields.need("step", int), least=0)
    if fields.need("num_layers", int) != len(layers):
        fields.refuse("num_layers", f"it holds {len(layers)}")

    parts: dict[str, dict[str, Array]] = {"weights": {}, "m": {}, "v": {}}
    for module, stored in _modules(layers, path):
        if stored.need("rank", int) != lora.rank:
            stored.refuse("rank", f"the checkpoint's is {lora.rank}")
        a, b = adapter_names(module)
        for key, (part, matrix) in _LISTS.items():
            parts[part][a if matrix == "A" else b] = _matrix(stored, key, lora.rank)
    first = next(iter(parts["weights"].values()))
    if (width := first.shape[1]) != fields.need("hidden_size", int):
        fields.refuse("hidden_size", f"the in_dim of its first q is {width}")
    optimizer = OptimizerState(step, {"m": parts["m"], "v": parts["v"]})
    record = Record.parse({k: v for k, v in fields.values.items() if isinstance(v, str)})
    loss = fields.get("loss", float, 0.0)
    return EntrenarCheckpoint(lora, parts["weights"], optimizer, loss, record.quantize)


def _with_arrays(values: dict[str, Any]) -> dict[str, Any]:
    """Convert a module's lists once it is parsed, as Python's floats take eight times the room."""
    for key in _LISTS:
        if isinstance(items := values.get(key), list) and set(map(type, items)) <= {int, float}:
            with np.errstate(over="ignore"), suppress(OverflowError):
                values[key] = np.array(items, np.float32)
    return values


def _modules(layers: list[Any], path: Path) -> Iterator[tuple[str, Fields]]:
    for number, layer in enumerate(layers):
        if not isinstance(layer, dict) or layer.keys() != _MODULES.keys():
            raise GradgateError(
                f"Layer {number} of {path} must hold exactly {', '.join(_MODULES)}."
            )
        for name, at in _MODULES.items():
            inner = Fields(layer, f"layer {number} of {path}").inner(name)
            yield f"model.layers.{number}.{at}", inner


def _matrix(module: Fields, key: str, rank: int) -> Array:
    if not isinstance(flat := module.values.get(key), np.ndarray):
        raise GradgateError(f"{key} of {module.origin} must be a flat list of numbers.")
    part, matrix = _LISTS[key]
    if matrix == "A":
        shape = rank, module.need("in_dim", int)
    else:
        shape = module.need("out_dim", int), rank
    if flat.size != math.prod(shape):
        raise GradgateError(
            f"{key} of {module.origin} has {flat.size:,} numbers, not {shape[0]} × {shape[1]}."
        )
    if part == "v" and (flat < 0).any():
        raise GradgateError(f"{key} of {module.origin} holds a negative mean of squares.")
    return finite(flat.reshape(shape), key, module.origin)
