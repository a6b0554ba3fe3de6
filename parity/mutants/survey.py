"""Finds what each case launches and costs, so that a mutant meets only the cases that reach it."""

import re
import subprocess
import time
from collections.abc import Iterable
from typing import NamedTuple

from gradgate.gpu.runtimes.emulated import EmulatedRuntime
from gradgate.gpu.sources import Variant
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.gate.cases import CASES
from gradgate.parity.gate.run import run_case
from gradgate.parity.mutants.cache import cached
from gradgate.parity.planted.planting import PATIENCE_S


class Run(NamedTuple):
    """A case in one precision, the CPU time that it takes, and the variants that it launches."""

    case: str
    precision: Precision
    seconds: float
    variants: frozenset[Variant]


class _Watched(EmulatedRuntime):
    """An emulator that notes which variants it is asked for."""

    patience_s = PATIENCE_S

    def __init__(self) -> None:
        super().__init__()
        self.variants = set[Variant]()

    def load(self, variants: Iterable[Variant]) -> None:
        self.variants.update(variants := list(variants))
        super().load(variants)


def surveyed(case: str, precision: Precision) -> Run:
    """Runs a case without a mutant. It must pass, or its failures would prove nothing."""
    runtime, start = _Watched(), time.process_time()
    if not (result := run_case(CASES[case], runtime, precision)).passed:
        raise GradgateError(f"{case} fails in {precision} without a mutant. {result.culprit}")
    return Run(case, precision, time.process_time() - start, frozenset(runtime.variants))


def compiled_lines(variant: Variant) -> set[tuple[str, int]]:
    """The files and lines for which the variant has machine code, by the compiler's line table."""
    command, source = EmulatedRuntime().compilation(variant, variant.source(), "-O0")
    return cached([source, *command], _line_table, command, source)


def _line_table(command: list[str], source: str) -> set[tuple[str, int]]:
    assembly = subprocess.check_output([*command, "-g1", "-S", "-o-"], input=source, text=True)
    files = dict(re.findall(r'\.file\s+(\d+) .*"(.*)"', assembly))
    places = re.findall(r"\.loc\s+(\d+) (\d+)", assembly)
    return {(files[number], int(line)) for number, line in places}
