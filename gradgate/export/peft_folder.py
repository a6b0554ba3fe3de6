"""A folder that peft loads: the adapter, and all that transformers needs to chat with it."""

from pathlib import Path

from gradgate.export.text_files import text_files
from gradgate.export.text_side import TextSide
from gradgate.files import atomic_write, trying_to
from gradgate.formats.huggingface.adapter import write_adapter
from gradgate.formats.huggingface.tokenizer_config import LEARNT_FALLBACK
from gradgate.formats.rwkv.fla_adapter import named_as_its_base
from gradgate.models import Source
from gradgate.oracle.spec.arrays import Weights


def write_peft_folder(
    folder: Path, source: Source, weights: Weights, text: TextSide | None
) -> None:
    """Write the adapter last, after its tokenizer's files. They replace any of an earlier save."""
    files = text_files(source, text)
    if fallback := source.model_files.get(LEARNT_FALLBACK):
        files[LEARNT_FALLBACK] = fallback
    with trying_to(f"make the folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        with atomic_write(folder / name) as file:
            file.write(content.encode())
    config, weights = named_as_its_base(source.config, weights, source.model_files)
    write_adapter(folder, config, weights, str(source.base), source.base_digest)
