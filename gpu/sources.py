"""Loads kernel sources, and reads each kernel's signature."""

import hashlib
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gradgate.gpu import edits

KERNELS = Path(__file__).parent / "kernels"

_INCLUDE = re.compile(r'#include "(.+)"')
_KERNEL = re.compile(r"__global__ void (?:__\w+__\([^)]*\)\s)*(\w+)\((.*?)\) \{", re.DOTALL)
_PARAMETER = re.compile(r"\s*(const )?(?:__grid_constant__ )?(\w+)(\*?) (\w+)\s*")


class KernelParameter(NamedTuple):
    """A kernel's parameter. A pointer that is not `const` counts as written."""

    name: str
    type: str
    pointer: bool
    const: bool


class Edit(NamedTuple):
    """A change to a file of this package, such as kernels/wkv.cu, that is made only in memory.

    `old` must match one place, token by token, as `gpu.edits` describes.
    """

    file: str
    old: str
    new: str

    @property
    def path(self) -> Path:
        return KERNELS.parent / self.file

    def result(self) -> str:
        """The file's edited text."""
        source, python = self.path.read_text("utf-8"), self.path.suffix == ".py"
        try:
            return edits.replace(source, self.old, self.new, python)
        except ValueError as error:
            raise ValueError(f"In {self.file}, {error}.") from None


@dataclass(frozen=True)
class Variant:
    """A `.cu` file with its macros set: the unit that is compiled, cached and gated."""

    file: str
    defines: tuple[tuple[str, int], ...]

    @property
    def label(self) -> str:
        return f"{self.file}[{' '.join(f'{name}={value}' for name, value in self.defines)}]"

    @property
    def needs_hopper(self) -> bool:
        """Whether it is compiled for sm_90a, and runs on nothing else."""
        return self.file.startswith("hopper_")

    @property
    def needs_fp8(self) -> bool:
        writes_codes = any(name.endswith("FORMS") and value > 1 for name, value in self.defines)
        return "fp8" in self.file or writes_codes

    @property
    def options(self) -> tuple[str, ...]:
        return ("-std=c++17", *(f"-D{name}={value}" for name, value in self.defines))

    def source(self, edit: Edit | None = None) -> str:
        """The text with its headers pasted in, so that compilers' caches notice their changes."""
        return _expand(f"{self.file}.cu", set(), edit)


@cache
def signatures(file: str) -> dict[str, list[KernelParameter]]:
    """The parameters of each kernel in a `.cu` file."""
    return {
        kernel: [_parameter(text) for text in parameters.split(",")]
        for kernel, parameters in _KERNEL.findall((KERNELS / f"{file}.cu").read_text("utf-8"))
    }


@cache
def waiting_kernels(file: str) -> set[str]:
    """The kernels of a `.cu` file whose own bodies call `wait_for_earlier_kernels` outright."""
    source = (KERNELS / f"{file}.cu").read_text("utf-8")
    bodies = {x[1]: source[x.end() :].partition("\n}\n")[0] for x in _KERNEL.finditer(source)}
    return {kernel for kernel, body in bodies.items() if "\n  wait_for_earlier_kernels();" in body}


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:32]


def cache_folder(name: str) -> Path:
    """The folder in which results that follow from the sources are kept between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradgate" / name


def _parameter(text: str) -> KernelParameter:
    match = _PARAMETER.fullmatch(text)
    if not match:
        raise ValueError(f"Cannot read the kernel parameter {text.strip()!r}.")
    const, type_, star, name = match.groups()
    return KernelParameter(name, type_, bool(star), bool(const))


def _expand(name: str, seen: set[str], edit: Edit | None) -> str:
    if name in seen:
        return ""
    seen.add(name)
    path, lines = KERNELS / name, [f'#line 1 "{name}"']
    text = edit.result() if edit and edit.path == path else path.read_text("utf-8")
    for number, line in enumerate(text.splitlines(), 1):
        if include := _INCLUDE.fullmatch(line):
            lines += [_expand(include[1], seen, edit), f'#line {number + 1} "{name}"']
        else:
            lines.append("" if line == "#pragma once" else line)
    return "\n".join(lines) + "\n"
