"""The Python interface: load a model, then ask for its logits, loss and gradients."""

from dataclasses import dataclass, field
from os import PathLike

import numpy as np
from numpy.typing import ArrayLike

from gradgate.backends import Backend, BackendName, open_backend
from gradgate.models import Source, read_source
from gradgate.oracle.spec.arrays import Array, Grads
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import Precision


@dataclass(frozen=True)
class LossAndGrads:
    """The mean cross-entropy, and each trainable parameter's gradient by checkpoint name."""

    loss: float
    grads: Grads = field(repr=False)


class Model:
    """A model on a back end. Get one from `load`."""

    def __init__(self, source: Source, backend: Backend) -> None:
        self._vocab_size = source.config.vocab_size
        self._idle = dict(source.idle)
        self._engine = backend.engine(source.config, source.weights)

    def loss_and_grads(
        self,
        input_ids: ArrayLike,
        targets: ArrayLike,
        *,
        l2wrap: bool = False,
        positions: ArrayLike | None = None,
    ) -> LossAndGrads:
        """All arrays are integers [B, T]. Targets are already shifted, and -100 is ignored.

        `l2wrap` adds RWKV-LM's pull on the largest logit to the gradients, not to the loss.
        `positions` count each token's place in its document, so a 0 starts a new one.
        """
        batch = Batch.of(self._vocab_size, input_ids, targets, positions)
        return LossAndGrads(*self._engine.loss_and_grads(batch, l2wrap))

    def logits(self, input_ids: ArrayLike) -> Array:
        """Integers [B, T] -> [B, T, V]."""
        return self._engine.logits(Batch.of(self._vocab_size, input_ids))

    def weights(self) -> dict[str, Array]:
        """A copy of every tensor by checkpoint name, in at least float32.

        That includes the adapter's, and those that the model never uses. 4-bit ones are decoded.
        """
        idle = {name: tensor.copy() for name, tensor in self._idle.items()}
        tensors = self._engine.frozen_weights() | self._engine.weights() | idle
        return {n: w.astype(np.float32) if w.itemsize < 4 else w for n, w in tensors.items()}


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
    found = read_source(
        source,
        chunk,
        top_k,
        adapter=adapter,
        quantize=quantize,
        revision=revision,
        allow_other_base=allow_other_base,
    )
    return Model(found, open_backend(backend, precision))
