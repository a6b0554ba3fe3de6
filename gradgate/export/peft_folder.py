"""A folder that peft loads: the adapter, and all that transformers needs to chat with it."""

from pathlib import Path

from gradgate.export.text_files import text_files
from gradgate.export.text_side import TextSide
from gradgate.files import atomic_write, trying_to
from gradgate.formats.huggingface.adapter import write_adapter
from gradgate.formats.huggingface.hub import CONFIG
from gradgate.formats.huggingface.prefixes import names_in
from gradgate.formats.huggingface.tokenizer_config import LEARNT_FALLBACK, model_file_fields
from gradgate.formats.rwkv.fla_adapter import named_as_its_base
from gradgate.models import Source
from gradgate.oracle.spec.arrays import Weights
from gradgate.oracle.spec.families.wrappers import PLAIN, wrapper_of


def write_peft_folder(
    folder: Path, source: Source, weights: Weights, text: TextSide | None
) -> None:
    """Write the adapter last, after its tokenizer's files. They replace any of an earlier save."""
    files = text_files(source, text, has_config=False)
    if fallback := source.model_files.get(LEARNT_FALLBACK):
        files[LEARNT_FALLBACK] = fallback
    with trying_to(f"make the folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        with atomic_write(folder / name) as file:
            file.write(content.encode())
    config, weights = named_as_its_base(source.config, weights, source.model_files)
    wrapper = wrapper_of(model_file_fields(source.model_files, CONFIG))
    theirs = config.with_prefix(wrapper.modules if wrapper else PLAIN)
    renamed = {other: weights[name] for name, other in names_in(config, theirs).items()}
    write_adapter(folder, theirs, renamed, str(source.base), source.base_digest, bool(wrapper))
