"""The digest of a model's weights, by which an adapter recognises its base."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from gradgate.files import atomic_write
from gradgate.gpu.sources import cache_folder
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.nf4 import NestedScales, Nf4, StoredWeights
from gradgate.oracle.spec.parameters import parameter_count, parameter_table

_PIECE = 1 << 20  # elements that are hashed by themselves, so that threads can share a tensor
_SMALLEST_CACHED = 1 << 24  # parameters


@dataclass(frozen=True)
class Digest:
    """A hash of a model's weights, computed when first needed. `files` are those that hold them."""

    config: ModelConfig
    weights: StoredWeights = field(compare=False)
    files: Sequence[Path] = field(compare=False)

    @cached_property
    def text(self) -> str:
        """The SHA-256 of all weights. A large model's is cached on the disk."""
        if parameter_count(self.config) < _SMALLEST_CACHED:
            return self._computed()
        files = ((path.resolve(), path.stat()) for path in self.files)
        stamps = [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in files]
        key = hashlib.sha256(ascii([stamps, self.config]).encode()).hexdigest()
        entry = cache_folder("digests") / key
        with suppress(OSError):
            return entry.read_text()
        text = self._computed()
        with suppress(OSError, GradgateError):  # without a cache, it is computed again next time
            entry.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(entry) as file:
                file.write(text.encode())
        return text

    def matches(self, saved: str) -> bool:
        """Whether a saved digest, of either format version, is this model's."""
        return saved == self.of_version_1() or saved == self.text

    def of_version_1(self) -> str:
        """The digest as checkpoints of format version 1 have it: the SHA-256 of two tensors."""
        config, digest = self.config, hashlib.sha256()
        last_value = config.layer_specs[-1].token_mixer.linears[-2]
        for module in (config.ends.final_norm.module, last_value.module):
            tensor = self.weights[f"{module}.weight"]
            digest.update((tensor.packed if isinstance(tensor, Nf4) else tensor.astype("<f4")).data)
        return digest.hexdigest()

    def _computed(self) -> str:
        """Hash the values in bfloat16, so that neither sharding nor a wider type matters."""
        digest = hashlib.sha256()
        with ThreadPoolExecutor() as pool:
            for name in sorted(parameter_table(self.config)):
                if isinstance(tensor := self.weights[name], Nf4):
                    digest.update(b"".join(part.tobytes() for part in _stored_parts(tensor)))
                else:
                    digest.update(b"".join(pool.map(_hashed, _pieces(tensor))))
                del tensor  # before the next is read
        return digest.hexdigest()


def _stored_parts(matrix: Nf4) -> list[Array]:
    if isinstance(scales := matrix.scales, NestedScales):
        return [matrix.packed, scales.codes, scales.absmax, np.array(scales.offset)]
    return [matrix.packed, scales]


def _pieces(tensor: Array) -> Iterable[Array]:
    flat = tensor.reshape(-1)
    return (flat[first : first + _PIECE] for first in range(0, flat.size, _PIECE))


def _hashed(piece: Array) -> bytes:
    if piece.dtype != bfloat16:
        piece = piece.astype(np.float32, copy=False).astype(bfloat16)
    return hashlib.sha256(piece.view(np.uint8).data).digest()
