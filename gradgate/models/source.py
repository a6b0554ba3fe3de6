"""`Source`, a model as read, and applying an adapter, quantisation or MoBA's settings to it."""

import hashlib
import warnings
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from gradgate.formats.huggingface.hub import CONFIG
from gradgate.formats.huggingface.model import TOKENIZER
from gradgate.formats.huggingface.tokenizer_config import (
    chat_templates,
    with_templates,
    with_vocab_size,
)
from gradgate.formats.safetensors_file import RawTensor
from gradgate.formats.weights import LazyWeights
from gradgate.models.adapters import SavedAdapter
from gradgate.models.digest import Digest
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.config import ModelConfig, Quantization
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.nf4 import Nf4, StoredWeights
from gradgate.oracle.spec.optimizers import OptimizerState
from gradgate.oracle.spec.parameters import parameter_table, trainable_table

DENSE = "none"  # as a quantisation
_DIGESTED_TENSORS = 8


@dataclass(frozen=True)
class Source:
    """A model and all its tensors, the adapter's included. Most are read on request.

    `model_files` are the texts of config.json, tokenizer_config.json and the like, by file name.
    `base` is where the model's own weights are: an absolute path, or a name on the Hub with its
    commit. `digest` tells that model from others of its size. An adapter stores both.
    `dtype` is the type in which the base is stored, unless that is a checkpoint.
    `checkpoint` is the one that was read, for which a run's folder or its `best.h5` only stands.
    The `carried` tensors, such as a vision tower's, only pass through to an export.

    Of all adapters only entrenar's brings its `optimizer` state and its last `loss`.
    """

    config: ModelConfig
    weights: StoredWeights
    tokenizer: str | None = None
    seq_len: int | None = None
    model_files: Mapping[str, str] = field(default_factory=dict)
    base: str | None = None
    digest: Digest | None = None
    dtype: str | None = None
    checkpoint: Path | None = None
    optimizer: OptimizerState | None = None
    loss: float | None = None
    carried: Mapping[str, RawTensor] = field(default_factory=dict)

    @property
    def base_digest(self) -> str | None:
        return self.digest.text if self.digest else None

    @property
    def is_published(self) -> bool:
        """Whether it is a Hugging Face model or a run that tuned one, not RWKV or a preset."""
        return CONFIG in self.model_files

    @property
    def is_stored_in_4_bits(self) -> bool:
        """Whether its files hold NF4, as bitsandbytes saves it, and not dense matrices."""
        quantized = [name for name, p in parameter_table(self.config).items() if p.quantized]
        return bool(quantized) and isinstance(self.weights[quantized[0]], Nf4)

    @property
    def idle(self) -> Weights:
        """The tensors that the forward pass never reads."""
        return self._other_than(parameter_table(self.config))

    def trained_digest(self) -> str:
        """A digest of its smallest trained tensors, which any training changes."""
        table, digest = trainable_table(self.config), hashlib.sha256()
        brought = sorted((p.size, name) for name, p in table.items() if name in self.weights)
        for _, name in brought[:_DIGESTED_TENSORS]:
            digest.update(np.asarray(self.weights[name], "<f4").tobytes())
        return digest.hexdigest()

    def saved_untrained(self) -> tuple[Weights, Mapping[str, RawTensor]]:
        """The untrained and the carried tensors that a checkpoint without a base holds too.

        They are read now, as their files may be gone by the next save. But a recurrent model may
        have most of its weights frozen, so those stay where they are.
        """
        if not self.config.trains_base:
            return {}, {}
        frozen = self._other_than(trainable_table(self.config))
        if not self.config.is_recurrent:
            frozen = {name: weight.astype(np.float32) for name, weight in frozen.items()}
        return frozen, {name: tensor.in_memory() for name, tensor in self.carried.items()}

    def _other_than(self, names: Container[str]) -> Weights:
        others = (name for name in self.weights if name not in names)
        return cast(Weights, LazyWeights.joined(self.weights).only(others))


def quantized(source: Source, quantize: str | None) -> Source:
    """The model, set to be quantised when it is loaded. Matrices stored in 4 bits stay so.

    None changes nothing, and "none" takes back the quantisation of an adapter's training.
    """
    config = source.config
    if quantize in (None, config.quantize or DENSE):
        return source
    if source.is_stored_in_4_bits:
        warnings.warn(f"{source.base} is already {config.quantize}, and stays so.", stacklevel=2)
        return source
    kind = None if quantize == DENSE else cast(Quantization, quantize)
    return replace(source, config=replace(config, quantize=kind))


def adapted(source: Source, adapter: SavedAdapter) -> Source:
    """The model with this adapter in place of any other, and set up as that was trained."""
    lora, base = source.config.lora, source.digest.config if source.digest else source.config
    if lora and (lora.saved_modules or source.config.vocab_size != base.vocab_size):
        raise GradgateError(
            f"The model's own adapter has changed its embedding or its head, so {adapter.name} "
            f"cannot take that one's place; give {source.base} as the model."
        )
    config, weights = adapter.fitted_to(quantized(source, adapter.quantize).config)
    earlier = trainable_table(source.config) if lora else {}
    source = with_embeddings_for(source, config)
    own = LazyWeights.joined(source.weights).only(n for n in source.weights if n not in earlier)
    texts = dict(adapter.texts)
    tokenizer = texts.pop(TOKENIZER, source.tokenizer)
    model_files = {**source.model_files, **texts}
    if "default" in (templates := chat_templates(texts)):  # so that none of the base's is left
        model_files = with_templates(model_files, templates)
    return replace(
        source,
        config=config.with_moba(*adapter.attention),
        weights=LazyWeights.joined(own, weights),
        tokenizer=tokenizer,
        model_files=model_files,
        optimizer=adapter.optimizer,
        loss=adapter.loss,
    )


def with_embeddings_for(source: Source, config: ModelConfig) -> Source:
    """The model under a config that may have another vocabulary, or have untied its head.

    New rows are zero, and an untied head is the embedding's copy.
    """
    base = source.config
    if (config.vocab_size, config.head) == (base.vocab_size, base.head):
        return replace(source, config=config)
    if config.ends.layer_inputs and config.vocab_size != base.vocab_size:
        raise GradgateError(
            f"{config.title} has an embedding for each layer, so its vocabulary cannot be resized."
        )

    def resized(name: str) -> Array:
        matrix = np.asarray(source.weights[name])[: config.vocab_size]
        return np.pad(matrix, ((0, config.vocab_size - len(matrix)), (0, 0)))

    origins = {config.head: base.head, config.embedding: base.embedding}
    ends = LazyWeights({n: partial(resized, x) for n, x in origins.items() if x in source.weights})
    return replace(
        source,
        config=config,
        weights=LazyWeights.joined(source.weights, ends),
        model_files=with_vocab_size(source.model_files, config.vocab_size),
    )
