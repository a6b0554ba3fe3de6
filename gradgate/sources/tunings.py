"""What `adapter` can name: a PEFT adapter, entrenar's checkpoint, an RWKV state, or a run's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from gradgate.files import first_bytes, trying_to
from gradgate.formats.adapter import Adapter, check_dimensions, read_adapter
from gradgate.formats.checkpoint import HDF5_MAGIC, read_checkpoint
from gradgate.formats.entrenar import ENTRENAR_PREFIX, read_entrenar
from gradgate.formats.hf_model import TOKENIZER, read_companions
from gradgate.formats.hub import ADAPTER_CONFIG, CONFIG
from gradgate.formats.pth import ZIP_MAGIC, read_pth
from gradgate.formats.weights import check_shapes
from gradgate.sources.places import Location, locate, locate_adapter
from oracle.spec.config import ModelConfig, RwkvConfig
from oracle.spec.engine import OptimizerState
from oracle.spec.errors import GradgateError
from oracle.spec.nf4 import StoredWeights
from oracle.spec.parameters import STATE, Shape, trainable_table
from oracle.spec.transformer import TransformerConfig
from oracle.spec.tuning import Lora

Fit = Callable[[ModelConfig], tuple[ModelConfig, StoredWeights]]


@dataclass(frozen=True)
class Tuning:
    """`fitted_to` gives a model's config with this added, and the tensors that it adds.

    `quantize` and `attention` are how its base was run in training, where that is known. `texts`
    are the tokenizer's files that come with it.
    """

    name: str
    fitted_to: Fit
    quantize: str | None = None
    attention: tuple[int | None, int | None] = (None, None)
    texts: Mapping[str, str] = field(default_factory=dict)
    moments: OptimizerState | None = None
    loss: float | None = None


def read_tuning(location: Location) -> Tuning:
    path = Path(location)
    with trying_to(f"read {location}"):
        if path.is_file():
            return _from_file(path)
        folder = locate_adapter(location)
        if ADAPTER_CONFIG not in folder and path.is_dir():
            if isinstance(saved := locate(location), Path):  # a run that tuned a state
                return _from_file(saved)
            if found := sorted(path.glob(f"{ENTRENAR_PREFIX}*.json")):
                raise GradgateError(
                    f"{path} holds entrenar's checkpoints; give one, as {found[0]}."
                )
        return from_peft(read_adapter(folder))


def from_peft(adapter: Adapter) -> Tuning:
    name, texts = adapter.folder.name, read_companions(adapter.folder)
    return Tuning(
        name, adapter.fitted_to, adapter.quantize, adapter.attention, _without_config(texts)
    )


def _from_file(path: Path) -> Tuning:
    start = first_bytes(path)
    if start.startswith(HDF5_MAGIC):
        return _from_checkpoint(path)
    if start.startswith(ZIP_MAGIC):
        stored = read_pth(path)
        if other := next((name for name in stored.shapes if not name.endswith(STATE)), None):
            raise GradgateError(f"{path} is not only a state: it holds {other}.")
        return Tuning(str(path), partial(_fit, path, None, stored.shapes, stored.weights))
    if path.name == ADAPTER_CONFIG or path.suffix == ".safetensors":
        raise GradgateError(f"{path} is a file; give the folder with {ADAPTER_CONFIG}.")
    saved = read_entrenar(path)
    shapes = {name: weight.shape for name, weight in saved.weights.items()}
    fit = partial(_fit, path, saved.lora, shapes, saved.weights)
    return Tuning(str(path), fit, moments=saved.moments, loss=saved.loss)


def _from_checkpoint(path: Path) -> Tuning:
    saved = read_checkpoint(path)
    if (config := saved.config).trains_base:
        raise GradgateError(f"{path} holds a whole model, not an adapter; give it as the model.")
    shapes = {name: parameter.shape for name, parameter in trainable_table(config).items()}
    return Tuning(
        str(path),
        partial(_fit, path, config.lora, shapes, saved.weights),
        config.quantize,
        (config.chunk, config.top_k) if isinstance(config, RwkvConfig) else (None, None),
        _without_config({**saved.companions, TOKENIZER: saved.tokenizer}),
    )


def _fit(
    path: Path,
    lora: Lora | None,
    shapes: Mapping[str, Shape],
    weights: StoredWeights,
    model: ModelConfig,
) -> tuple[ModelConfig, StoredWeights]:
    """Without `lora`, the weights are a state."""
    is_rwkv = not any(".layers." in name for name in shapes)
    if is_rwkv != isinstance(model, RwkvConfig):
        kinds = ("RWKV", "a transformer") if is_rwkv else ("a transformer", "RWKV")
        raise GradgateError(f"{path} is for {kinds[0]}, but this model is {kinds[1]}.")
    config: ModelConfig
    if isinstance(model, TransformerConfig):
        check_dimensions(shapes, model, path)
        config = replace(model, lora=lora)
    else:
        config = replace(model, lora=lora) if lora else replace(model, train_only="state")
    check_shapes(shapes, trainable_table(config), path)
    return config, weights


def _without_config(texts: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in texts.items() if name != CONFIG}
