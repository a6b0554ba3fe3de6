"""Rewrite what is generated in the manual: its `<!-- table: NAME -->` blocks, and the charts."""

import re
from collections.abc import Callable
from pathlib import Path

from gradgate.oracle.spec.parameters import parameter_count
from gradgate.training.presets import PRESETS, Preset
from scripts import curve_figures, figure_tables, mutant_tables, scaling_tables
from scripts.command_reference import command_reference
from scripts.figure_tables import FIGURES, card, read
from scripts.markdown import table

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHART = FIGURES / "peers.svg"
SLOT = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def presets() -> str:
    def row(name: str, preset: Preset) -> list[str]:
        config, settings = preset.config, preset.settings
        millions = parameter_count(config) / 1e6
        return [
            f"`{name}`",
            f"{millions:,.0f} M" if millions >= 1 else f"{millions:.2f} M",
            f"{config.width:,}",
            config.layer_summary,
            f"{config.vocab_size:,}" if preset.fixed_vocabulary else "the tokenizer's",
            f"{settings.steps:,}",
            f"{settings.accumulation_steps} × {settings.batch_size} × {settings.seq_len:,}",
            f"{settings.lr:.0e}".replace("e-0", "e-"),
            settings.optimizer_type.title,
        ]

    sizes = ["Parameters", "Width", "Layers", "Vocabulary"]
    headings = ["Preset", *sizes, "Steps", "Micro-batches × rows × tokens", "Rate", "Optimiser"]
    return table(headings, (row(*item) for item in PRESETS.items()))


TABLES: dict[str, Callable[[], str]] = {
    "commands": command_reference,
    "presets": presets,
    "headlines": lambda: figure_tables.headlines(read("bench"), read("planted")),
    "parity": lambda: figure_tables.parity(read("parity")),
    "fuzz": lambda: figure_tables.fuzz(read("fuzz"), read("fuzz-emulated")),
    "planted": lambda: figure_tables.planted(read("planted")),
    "mutants": lambda: card(read("mutants")) + mutant_tables.by_kind(read("mutants")),
    "survivors": lambda: mutant_tables.survivors(read("mutants")),
    "bench": lambda: figure_tables.bench(read("bench")),
    "portable": lambda: figure_tables.portable(read("bench-portable"), read("bench")),
    "peers": lambda: figure_tables.peers(read("bench")),
    "floors": lambda: figure_tables.floors(read("bench")),
    "fp8-scaling": lambda: figure_tables.fp8_scaling(read("fp8-scaling")),
    "loss-curves": lambda: curve_figures.times(read("loss-curves")),
    "ranks": lambda: card(read("ranks")) + table(*scaling_tables.one_rank(read("ranks"))),
    "shards": lambda: table(*scaling_tables.shards(read("ranks"))),
    "scaling": lambda: table(*scaling_tables.expected_scaling(read("ranks"))),
}


def filled(page: str) -> str:
    return SLOT.sub(lambda slot: f"{slot[1]}{TABLES[slot[2]]()}{slot[3]}", page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text("utf-8")), "utf-8")
    CHART.write_text(figure_tables.peers_chart(read("bench")), "utf-8")
    curve_figures.plot(read("loss-curves"), FIGURES / "loss-curves.png")
