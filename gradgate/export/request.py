"""What `gradgate export` is asked for. Nothing heavy is imported here, as `--help` needs it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gradgate.oracle.spec.errors import GradgateError

Format = Literal["hf", "peft", "pth", "gguf", "entrenar"]
Dtype = Literal["bfloat16", "float16", "float32", "q8_0"]
Base = Literal["original", "nf4", "nf4-double"]

_SUFFIXES: dict[str, Format] = {".pth": "pth", ".gguf": "gguf", ".json": "entrenar"}
# The formats on which each option has an effect.
_USES = {
    "dtype": ("hf", "pth", "gguf"),
    "merge_onto": ("hf", "pth", "gguf"),
    "chat_template": ("hf", "peft", "gguf"),
    "tokenizer": ("hf", "peft", "gguf"),
}


@dataclass(frozen=True)
class Request:
    """The command's flags, and None where not given."""

    model: str
    out: Path
    adapter: str | None = None
    format: Format | None = None
    dtype: Dtype | None = None
    merge_onto: Base | None = None
    chat_template: Path | None = None
    tokenizer: str | None = None
    revision: str | None = None
    allow_other_base: bool = False

    def checked_format(self) -> Format:
        """The one asked for, else the suffix's, provided that the other flags go with it."""
        implied = _SUFFIXES.get(self.out.suffix.lower())
        chosen = self.format or implied or "hf"
        if implied not in (None, chosen):
            raise GradgateError(f"{self.out} is named like {implied}, but --format is {chosen}.")
        if self.out.suffix.lower() in (".safetensors", ".pt", ".bin") and chosen in ("hf", "peft"):
            raise GradgateError(f"{self.out} is named like a file, but {chosen} is a folder.")
        for option, formats in _USES.items():
            if getattr(self, option) is not None and chosen not in formats:
                flag = option.replace("_", "-")
                raise GradgateError(f"--{flag} is for {', '.join(formats)}, not for {chosen}.")
        if self.dtype == "q8_0" and chosen != "gguf":
            raise GradgateError(f"--dtype q8_0 is for gguf, not for {chosen}.")
        return chosen
