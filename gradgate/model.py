"""The Python interface: a loaded model's logits, loss and gradients, and its other uses."""

from collections import abc
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gradgate.backends import Backend, BackendName, open_backend
from gradgate.evaluation.request import check_request
from gradgate.evaluation.scoring import score
from gradgate.export.options import ExportOptions
from gradgate.export.run import check_export, export_model
from gradgate.generation import Completion, Generator, Stream
from gradgate.inference import LazyModel, source_of
from gradgate.models import Source
from gradgate.options.base import checked_data
from gradgate.options.data import Data
from gradgate.options.inference import EvalOptions, GenerateOptions, LoadOptions
from gradgate.options.wording import in_keywords
from gradgate.oracle.spec.arrays import Array, Grads
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.errors import GradgateError, OutOfMemoryError
from gradgate.training.config import TrainConfig

Result = TypeVar("Result")


@dataclass(frozen=True)
class LossAndGrads:
    """The mean cross-entropy, and each trainable parameter's gradient by checkpoint name."""

    loss: float
    grads: Grads = field(repr=False)


class Model:
    """A model on a back end. Get one from `load`."""

    def __init__(self, source: Source, backend: Backend, origins: Sequence[str] = ()) -> None:
        self._vocab_size = source.config.vocab_size
        self._idle = dict(source.idle)
        self._engine = backend.engine(source.config, source.weights)
        self._loaded = LazyModel(source, lambda: backend, origins)
        self._loaded.engine = self._engine

    def loss_and_grads(
        self,
        input_ids: ArrayLike,
        targets: ArrayLike,
        *,
        l2wrap: bool = False,
        positions: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> LossAndGrads:
        """Compute a batch's mean cross-entropy and its gradients.

        All arrays are integers [B, T]. Targets are already shifted, and -100 is ignored.
        `l2wrap` adds RWKV-LM's pull on the largest logit to the gradients, not to the loss.
        `positions` count each token's place in its document, so a 0 starts a new one.
        With `weights` [B, T] of any sign, the loss is sum(weights · cross-entropy) divided by the
        number of targets.
        """
        batch = Batch.of(self._vocab_size, input_ids, targets, positions, weights)
        return LossAndGrads(*self._with_room(lambda: self._engine.loss_and_grads(batch, l2wrap)))

    def logprobs(
        self, input_ids: ArrayLike, targets: ArrayLike, *, positions: ArrayLike | None = None
    ) -> Array:
        """Compute each target's log-probability [B, T], which is 0 where the target is -100."""
        batch = Batch.of(self._vocab_size, input_ids, targets, positions)
        return self._with_room(lambda: self._engine.logprobs(batch))

    def logits(self, input_ids: ArrayLike) -> Array:
        """Compute the logits [B, T, V] of token ids [B, T]."""
        batch = Batch.of(self._vocab_size, input_ids)
        return self._with_room(lambda: self._engine.logits(batch))

    def weights(self) -> dict[str, Array]:
        """A copy of every tensor by checkpoint name, in at least float32.

        That includes the adapter's, and those that the model never uses. 4-bit ones are decoded.
        """
        idle = {name: tensor.copy() for name, tensor in self._idle.items()}
        tensors = self._engine.frozen_weights() | self._engine.weights() | idle
        return {n: w.astype(np.float32) if w.itemsize < 4 else w for n, w in tensors.items()}

    def evaluate(self, data: Data | PathLike[str] | None = None, **options: Any) -> dict[str, Any]:
        """Measure the loss and perplexity on a path, several, or rows, or else run `tasks`.

        The options are the flags of `gradgate eval`, and the result has the keys of its `--json`.
        """
        if self._loaded.idle_decoder:  # rows could not be read again after a lack of memory
            self._loaded.drop_decoder()
        with in_keywords(EvalOptions, LoadOptions):
            check_request(chosen := EvalOptions(**options), has_data=data is not None)
            if data is not None:
                return score(self._loaded, checked_data("data", data), chosen)[0]
            from gradgate.evaluation.harness.tasks import run_tasks

            return run_tasks(self._loaded, chosen)

    def generate(
        self,
        prompts: Iterable[Any],
        tokens: int = 64,
        temperature: float | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Sample up to `tokens` after each prompt: a string, a list of turns or of token ids.

        A chat model replies to a string unless `chat=False`. The options are the flags of
        `gradgate generate`. With `samples=n`, each prompt has n completions in a row.
        """
        with in_keywords(GenerateOptions, LoadOptions):
            chosen = GenerateOptions(tokens=tokens, temperature=temperature, **options)
            return Generator(self._loaded, chosen).complete(prompts)

    def stream(
        self, prompt: Any, tokens: int = 64, temperature: float | None = None, **options: Any
    ) -> Stream:
        """Sample after one prompt as `generate` does, and iterate over the text as it is drawn."""
        with in_keywords(GenerateOptions, LoadOptions):
            chosen = GenerateOptions(tokens=tokens, temperature=temperature, **options)
            if chosen.samples > 1:
                raise GradgateError("stream draws one sample; for several, call generate.")
            generator = Generator(self._loaded, chosen)
            encoded = generator.encoder.encode(prompt, marks_history=True)

        def pieces() -> abc.Generator[str | Completion, None, None]:
            with in_keywords(GenerateOptions, LoadOptions, warnings_too=False):
                yield from generator.stream(encoded)

        return Stream(pieces())

    def export(self, path: str | PathLike[str], format: str | None = None, **options: Any) -> Path:
        """Write the model in another tool's format, by default the one of the path's suffix.

        The path must be new, and is returned. The options are the flags of `gradgate export`.
        """
        chosen, model = ExportOptions(**options | {"out": path, "format": format}), self._loaded
        with in_keywords(TrainConfig, ExportOptions, out="path"):
            check_export(chosen)
            export_model(model.source, chosen, next(iter(model.origins), str(model.source.base)))
        return chosen.out

    def _with_room(self, compute: Callable[[], Result]) -> Result:
        """Compute, and if memory is short, do so again without the cache that `generate` keeps."""
        if self._loaded.idle_decoder:
            with suppress(OutOfMemoryError):
                return compute()
            self._loaded.drop_decoder()
        return compute()


def load(
    source: str | PathLike[str],
    adapter: str | PathLike[str] | None = None,
    quantize: str | None = None,
    backend: BackendName = "auto",
    precision: Precision = "fast",
    chunk: int | None = None,
    top_k: int | None = None,
    *,
    revision: str | None = None,
    allow_other_base: bool = False,
) -> Model:
    """Load a Hugging Face folder or name, a `.pth` file, a checkpoint, or a run's newest one.

    `adapter` is a PEFT adapter's folder or name, entrenar's JSON, an RWKV state's `.pth`, or a run
    or checkpoint of an adapter or a state; with one, only it is trainable. It is refused if it was
    trained on another model, unless `allow_other_base`. `quantize` is "nf4", or "nf4-double" for
    double quantisation, and freezes the model. It defaults to how an adapter was trained, which
    "none" overrides. `revision` is a branch, tag or commit of a model on the Hub.

    `chunk` and `top_k` set RWKV-X's sparse attention: a query sees its own block of `chunk`
    tokens and `top_k` earlier ones, or all of them if `top_k` is 0. They default to what
    gradgate stored, and for another tool's `.pth` to RWKV-X's 2,048 and 2.

    Raises `GradgateError` for bad input and for a back end that cannot start.
    """
    options = LoadOptions(
        model=source,
        adapter=adapter,
        quantize=quantize,
        backend=backend,
        precision=precision,
        chunk=chunk,
        top_k=top_k,
        revision=revision,
        allow_other_base=allow_other_base,
    )
    with in_keywords(LoadOptions, model="source"):
        found = source_of(options)
        return Model(found, open_backend(options.backend, options.precision), options.origins)
