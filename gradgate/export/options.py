"""The options of an export. Nothing heavy is imported here, as `--help` needs it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

from gradgate.options import shared
from gradgate.options.base import Option, Options, flag_of
from gradgate.oracle.spec.errors import GradgateError

Format = Literal["hf", "peft", "pth", "gguf", "entrenar"]
# The types that llama-quantize makes without an importance matrix.
SmallDtype = Literal[
    "q6_k",
    "q5_k_m",
    "q5_k_s",
    "q5_0",
    "q4_k_m",
    "q4_k_s",
    "q4_0",
    "q3_k_l",
    "q3_k_m",
    "q3_k_s",
    "q2_k",
]
Dtype = Literal["bfloat16", "float16", "float32", "q8_0", SmallDtype]
Base = Literal["original", "nf4", "nf4-double"]

_REPOSITORY = re.compile(r"(?!.*(--|\.\.))\w[\w.-]*/\w([\w.-]{0,94}\w)?", re.ASCII)
_SUFFIXES: dict[str, Format] = {".pth": "pth", ".gguf": "gguf", ".json": "entrenar"}
# The formats on which each option has an effect.
_USES = {
    "dtype": ("hf", "pth", "gguf"),
    "merge_onto": ("hf", "pth", "gguf"),
    "chat_template": ("hf", "peft", "gguf"),
    "tokenizer": ("hf", "peft", "gguf"),
}


@dataclass(frozen=True, init=False)
class ExportOptions(Options):
    """Where to write a model, and how."""

    out: Annotated[Path, Option("The file or folder to write; it must be new.")]
    format: Annotated[
        Format | None,
        Option(
            "A Hugging Face folder, a PEFT adapter, RWKV's .pth, llama.cpp's .gguf or entrenar's "
            ".json. Default: by the suffix of --out, else hf."
        ),
    ] = None
    dtype: Annotated[
        Dtype | None,
        Option(
            "The weights' type: bfloat16, float16 or float32. gguf also takes q8_0 and, through "
            f"llama-quantize, {', '.join(get_args(SmallDtype))}. Default: the base model's.",
            metavar="TYPE",
        ),
    ] = None
    merge_onto: Annotated[
        Base | None,
        Option(
            "Merge an adapter into the base model as it is stored, or as rounded to 4 bits. "
            "Default: as the adapter was trained."
        ),
    ] = None
    chat_template: shared.ChatTemplateOption = None
    tokenizer: shared.TokenizerOption = None
    push: Annotated[
        str | None,
        Option("Also upload the export to this repository on the Hub.", metavar="OWNER/NAME"),
    ] = None
    public: Annotated[
        bool, Option("Push to a public repository. Default: only to a private one.")
    ] = False

    @property
    def needs_llama_quantize(self) -> bool:
        return self.dtype in get_args(SmallDtype)

    def checked_format(self) -> Format:
        """The format asked for, else the suffix's. Options that do not go with it are refused."""
        implied = _SUFFIXES.get(self.out.suffix.lower())
        chosen = self.format or implied or "hf"
        if implied not in (None, chosen):
            raise GradgateError(f"{self.out} is named like {implied}, but --format is {chosen}.")
        if self.out.suffix.lower() in (".safetensors", ".pt", ".bin") and chosen in ("hf", "peft"):
            raise GradgateError(f"{self.out} is named like a file, but {chosen} is a folder.")
        for option, formats in _USES.items():
            if getattr(self, option) is not None and chosen not in formats:
                raise GradgateError(
                    f"{flag_of(option)} is for {', '.join(formats)}, not for {chosen}."
                )
        if (self.dtype == "q8_0" or self.needs_llama_quantize) and chosen != "gguf":
            raise GradgateError(f"--dtype {self.dtype} is for gguf, not for {chosen}.")
        if self.push is not None and not _REPOSITORY.fullmatch(self.push):
            raise GradgateError(f"--push must be spelled OWNER/NAME, not {self.push!r}.")
        if self.public and not self.push:
            raise GradgateError("--public says how to push, so it needs --push too.")
        return chosen
