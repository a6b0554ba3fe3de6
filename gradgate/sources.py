"""Finding and reading a model: a `.pth` file, a checkpoint, or a run's folder."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from gradgate.files import trying_to
from gradgate.formats.checkpoint import HDF5_MAGIC, read_checkpoint
from gradgate.formats.pth import LEGACY_MAGIC, ZIP_MAGIC, read_pth
from gradgate.formats.run_folder import checkpoints_in
from gradgate.formats.state_dict import check_weights, infer_config
from oracle.spec.arrays import Array, Weights
from oracle.spec.config import RwkvConfig
from oracle.spec.errors import GradgateError
from oracle.spec.parameters import parameter_table


@dataclass(frozen=True)
class Source:
    """A model and all its tensors. Only a checkpoint knows its tokenizer and row length."""

    config: RwkvConfig
    weights: Weights
    tokenizer: str | None = None
    seq_len: int | None = None

    @property
    def unused(self) -> dict[str, Array]:
        """The tensors that the forward pass never reads. Engines drop them, so others keep them."""
        table = parameter_table(self.config)
        return {name: tensor for name, tensor in self.weights.items() if name not in table}


def read_source(
    source: str | PathLike[str], chunk: int | None = None, top_k: int | None = None
) -> Source:
    """`chunk` and `top_k` default to what a checkpoint stores, and for a `.pth` to dense."""
    with trying_to(f"read {source}"):
        path = _model_file(Path(source))
        found = _read(path)
    check_weights(found.weights, found.config, path)
    return replace(found, config=with_attention(found.config, chunk, top_k))


def with_attention(config: RwkvConfig, chunk: int | None, top_k: int | None) -> RwkvConfig:
    """Override those of MoBA's two settings that are given."""
    return replace(
        config,
        chunk=config.chunk if chunk is None else chunk,
        top_k=config.top_k if top_k is None else top_k,
    )


def _model_file(path: Path) -> Path:
    if not path.exists():
        raise GradgateError(
            f"{path} does not exist; a model is a local .pth file, checkpoint or run folder."
        )
    if not path.is_dir():
        return path
    if saved := checkpoints_in(path):
        return saved[-1]
    if (path / "config.json").exists():
        raise GradgateError(f"{path} is a Hugging Face folder, which is not supported yet.")
    raise GradgateError(f"The folder {path} holds no checkpoint (step-N.h5).")


def _read(path: Path) -> Source:
    """Go by a file's first bytes, whatever its name."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(HDF5_MAGIC):
        saved = read_checkpoint(path)
        return Source(saved.config, saved.weights, saved.tokenizer, saved.seq_len)
    if start.startswith(ZIP_MAGIC):
        weights = read_pth(path)
        return Source(infer_config(weights, path), weights)

    if not start:
        raise GradgateError(f"{path} is empty.")
    if start.startswith(LEGACY_MAGIC):
        raise GradgateError(f"{path} is in the format of PyTorch before 1.6; save it again.")
    if start.startswith(b"version https://git-lfs"):
        raise GradgateError(f"{path} is only a Git LFS pointer; fetch the file with git lfs pull.")
    raise GradgateError(f"{path} is neither a PyTorch .pth file nor a gradgate checkpoint.")
