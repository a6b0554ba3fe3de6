"""Reading an adapter: PEFT's, entrenar's, an RWKV state, or a run's checkpoint of one."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path

from gradgate.files import first_bytes, trying_to
from gradgate.formats.entrenar import ENTRENAR_PREFIX, read_entrenar
from gradgate.formats.huggingface.adapter import Adapter, check_adapter_shapes, read_adapter
from gradgate.formats.huggingface.hub import ADAPTER_CONFIG, CONFIG
from gradgate.formats.huggingface.model import TOKENIZER, read_model_files
from gradgate.formats.huggingface.prefixes import names_in, tuned_like, with_prefix_of
from gradgate.formats.huggingface.tokenizer_config import LEARNT_FALLBACK, TEMPLATE
from gradgate.formats.native.checkpoint import HDF5_MAGIC, read_checkpoint
from gradgate.formats.record import Record
from gradgate.formats.rwkv.fla_adapter import fit_adapter
from gradgate.formats.rwkv.fla_config import FLA_CONFIG
from gradgate.formats.rwkv.pth import ZIP_MAGIC, read_pth
from gradgate.formats.weights import LazyWeights
from gradgate.models.locations import Location, locate_adapter
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import STATE, Shape
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.oracle.spec.optimizers import OptimizerState
from gradgate.oracle.spec.parameters import trainable_table

Fit = Callable[[ModelConfig], tuple[ModelConfig, StoredWeights]]


@dataclass(frozen=True)
class SavedAdapter(Record):
    """A LoRA adapter or an RWKV state, read from any format.

    `fitted_to` takes a model's config, and gives the config with the adapter and the adapter's
    tensors.
    """

    _: KW_ONLY
    name: str
    fitted_to: Fit
    base: str | None = None  # where its base was
    optimizer: OptimizerState | None = None
    loss: float | None = None


def read_saved_adapter(location: Location) -> SavedAdapter:
    """Read an adapter from a file, a folder or the Hub. A run gives its newest checkpoint."""
    path = Path(location)
    with trying_to(f"read {location}"):
        place = locate_adapter(location)
        if isinstance(place, Path):
            return _from_file(place)
        if ADAPTER_CONFIG not in place and (found := sorted(path.glob(f"{ENTRENAR_PREFIX}*.json"))):
            raise GradgateError(f"{path} holds entrenar's checkpoints; give one, as {found[0]}.")
        return from_peft(read_adapter(place))


def from_peft(peft: Adapter) -> SavedAdapter:
    texts = _without_config(read_model_files(peft.folder))
    if (fallback := texts.get(LEARNT_FALLBACK)) and texts.get(TEMPLATE, "").endswith(fallback):
        del texts[TEMPLATE]  # it is that one again, for transformers
    record = replace(peft.record, texts=texts)
    name, fit = peft.folder.name, partial(fit_adapter, peft)
    return SavedAdapter(**vars(record), name=name, fitted_to=fit, base=peft.base)


def _from_file(path: Path) -> SavedAdapter:
    start = first_bytes(path)
    if start.startswith(HDF5_MAGIC):
        return _from_checkpoint(path)
    if start.startswith(ZIP_MAGIC):
        stored = read_pth(path)
        if other := next((name for name in stored.shapes if not name.endswith(STATE)), None):
            raise GradgateError(f"{path} is not only a state: it holds {other}.")
        fit = partial(_fit, path, None, stored.shapes, stored.weights)
        return SavedAdapter(**vars(stored.record), name=str(path), fitted_to=fit)
    if path.name == ADAPTER_CONFIG or path.suffix == ".safetensors":
        raise GradgateError(f"{path} is a file; give the folder with {ADAPTER_CONFIG}.")
    saved = read_entrenar(path)
    shapes = {name: weight.shape for name, weight in saved.weights.items()}
    fit = partial(_fit, path, saved.lora, shapes, saved.weights)
    return SavedAdapter(
        quantize=saved.quantize,
        name=str(path),
        fitted_to=partial(_fit_entrenar, fit),
        optimizer=saved.optimizer,
        loss=saved.loss,
    )


def _from_checkpoint(path: Path) -> SavedAdapter:
    saved = read_checkpoint(path)
    if (config := saved.config).trains_base:
        raise GradgateError(f"{path} holds a whole model, not an adapter; give it as the model.")
    shapes = {name: parameter.shape for name, parameter in trainable_table(config).items()}
    return SavedAdapter(
        config.moba,
        config.quantize,
        saved.base_digest,
        _without_config({**saved.model_files, TOKENIZER: saved.tokenizer}),
        name=str(path),
        fitted_to=partial(_fit, path, config.lora, shapes, saved.weights),
        base=saved.base,
    )


def _fit(
    path: Path,
    lora: Lora | None,
    shapes: Mapping[str, Shape],
    weights: StoredWeights,
    model: ModelConfig,
) -> tuple[ModelConfig, StoredWeights]:
    """Add the adapter to a model's config, and check its shapes. Without `lora`, it is a state."""
    is_rwkv = not any(".layers." in name for name in shapes)
    if is_rwkv != model.is_recurrent:
        kinds = ("RWKV", "a transformer") if is_rwkv else ("a transformer", "RWKV")
        raise GradgateError(f"{path} is for {kinds[0]}, but this model is {kinds[1]}.")
    theirs = with_prefix_of(model, shapes)
    if lora and (lora.saved_modules == ("embedding",) or theirs.untied().head in shapes):
        theirs = theirs.untied()  # as peft had left it
    theirs = theirs.with_adapter(lora, shapes) if lora else replace(theirs, train_only="state")
    check_adapter_shapes(shapes, theirs, path)
    config = tuned_like(model, theirs) if lora else theirs
    names = names_in(config, theirs).items()
    return config, LazyWeights({ours: partial(weights.__getitem__, name) for ours, name in names})


def _fit_entrenar(fit: Fit, model: ModelConfig) -> tuple[ModelConfig, StoredWeights]:
    if not model.is_recurrent and (refusal := model.export_refusal("entrenar")):
        raise GradgateError(refusal)
    return fit(model)


def _without_config(texts: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in texts.items() if name not in (CONFIG, FLA_CONFIG)}
