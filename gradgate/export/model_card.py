"""A model card for the Hub. It says only what the run recorded, and names nothing local."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import tomli_w

from gradgate.export.run_record import RunRecord
from gradgate.formats.native.checks import Stretch
from gradgate.formats.native.public_options import repository_of
from gradgate.models import Source
from gradgate.terminal import one_line, plural
from gradgate.version import __version__

CARD = "README.md"

_LIBRARIES = {"hf": "transformers", "peft": "peft", "gguf": "gguf"}  # the Hub's names, by format
# The options that have their own line in the card, or say nothing about the model.
_NOT_SETTINGS = (
    *("model", "adapter", "data", "eval_data", "backend", "audit_every"),
    *("keep", "log_every", "save_every", "tensorboard", "wandb"),
)
_BACKENDS = {
    "cpu": "ran on the NumPy oracle itself, with no gate and no audits",
    "emulated": "ran on emulated kernels, which are not gated before training",
}


def model_card(source: Source, record: RunRecord | None, format: str, summary: str) -> str:
    """The card's text. The `summary` says what was exported."""
    from huggingface_hub import ModelCardData

    options = record.options if record else {}
    is_own_base = record and source.base == str(record.checkpoint)
    base = options.get("model") if is_own_base else source.base
    repository, data = repository_of(base), options.get("data", [])
    metadata = ModelCardData(
        base_model=repository,
        datasets=[*dict.fromkeys(filter(None, map(repository_of, data)))] or None,
        library_name=_LIBRARIES.get(format),
        pipeline_tag="text-generation",
        tags=["gradgate"],
    )
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# A model from {_code(repository)}" if repository else f"# {source.config.title}",
        f"gradgate {__version__} exported this: {summary}.",
        *(_training(record, base) if record else ["It found no record of a training run."]),
    ]
    return "\n\n".join(parts) + "\n"


def _training(record: RunRecord, base: object) -> Iterator[str]:
    yield "## Training"
    yield "\n".join(f"- {name}: {fact}" for name, fact in _facts(record, base) if fact)
    yield "Losses are cross-entropies in nats, from the run: before any merging or rounding."
    options = record.options.items()
    settings = {name: v for name, v in options if name not in _NOT_SETTINGS and v is not None}
    yield f"```toml\n{tomli_w.dumps(settings)}```"  # where a string stays on its key's line
    yield "## Checks"
    yield (
        "gradgate holds its GPU kernels to a NumPy oracle. The gate compares their gradients "
        "before training, and an audit compares a sample of each op's results in a real step. "
        "Neither says how good the model is, or checks the exported file."
    )
    yield "\n".join(f"- {line}" for line in _checks(record))


def _facts(record: RunRecord, base: object) -> Iterator[tuple[str, str | None]]:
    options, step, identity = record.options, record.progress.step, record.progress.identity
    yield "Base model", _places([base] if base else [])
    yield "Starting adapter", _places([options["adapter"]] if "adapter" in options else [])
    yield "Data", _places(options.get("data", []))
    yield "Held-out data", _places(options.get("eval_data", []))
    for key, name in {"training examples": "Examples", "training tokens": "Tokens"}.items():
        yield name, f"{identity[key]:,}" if isinstance(identity.get(key), int) else None
    yield "Step", f"{step:,} of {options['steps']:,}" if "steps" in options else f"{step:,}"
    planned = (x.planned_steps for x in record.stretches if x.first_step <= step)
    if earlier := [f"{n:,}" for n in dict.fromkeys(planned) if n != options.get("steps")]:
        yield "Its first steps had the rates of a run of", f"{', then of '.join(earlier)} steps"
    own = next((row for row in record.metrics if row["step"] == step and row.get("tokens")), {})
    yield "Training loss of that step", _loss(own.get("loss"))
    yield "Held-out loss after it", _loss(record.progress.held_out_loss)
    if scored := [row for row in record.metrics if row.get("held_out_loss") is not None]:
        best = min(scored, key=lambda row: row["held_out_loss"])
        lowest = f"{_loss(best['held_out_loss'])}, after step {best['step']:,}"
        yield "The run's lowest held-out loss", lowest


def _checks(record: RunRecord) -> Iterator[str]:
    """Yield what is known of the steps up to the checkpoint's."""
    if (reason := record.checkpoint.suffix[1:]) in ("unaudited", "diverged"):
        yield f"**The run set this checkpoint aside as {reason}.**"
    step = record.progress.step
    stretches = [stretch for stretch in record.stretches if stretch.first_step <= step]
    unknown, *spans = pairwise([1, *(stretch.first_step for stretch in stretches), step + 1])
    if unknown[1] > 1:
        yield f"{_steps(*unknown)}: no record says whether the gate ran."
    for stretch, span in zip(stretches, spans, strict=True):
        yield f"{_steps(*span)}, with gradgate {_code(stretch.version)}: {_where(stretch)}."
        if stretch.failed_step:
            yield f"**The audit of step {stretch.failed_step:,} failed.**"

    rows = [row for row in record.metrics if row["step"] <= step and "audit_error" in row]
    passed = {row["step"]: row["audit_error"] for row in rows if row["audit_error"] is not None}
    if passed:
        yield (
            f"Audits passed at {plural(len(passed), 'step')}, the last of them step "
            f"{max(passed):,}. The largest error was {max(passed.values()):.1e}."
        )
    else:
        yield "No audit of these steps is recorded as passed."
    if unjudged := [x for stretch in stretches for x in stretch.unjudged_steps if x in passed]:
        yield f"In {len(unjudged):,} of those audits, some results could not be judged."
    if others := len(rows) - len(passed):
        yield f"{plural(others, 'audit')} began and did not pass, or gave no verdict."


def _where(stretch: Stretch) -> str:
    if stretch.gated:
        return f"ran on {_code(stretch.device)}, after the gate had passed there"
    return _BACKENDS.get(stretch.backend, "was not gated")


def _steps(first: int, end: int) -> str:
    return f"Step {first:,}" if end == first + 1 else f"Steps {first:,} to {end - 1:,}"


def _places(locations: list[Any]) -> str:
    named = [_code(location) for location in locations if repository_of(location)]
    local = len(locations) - len(named)
    return ", ".join(named + [plural(local, "local source")] * bool(local))


def _loss(value: float | None) -> str | None:
    return None if value is None else f"{value:.4f}"


def _code(text: object) -> str:
    """A code span, in which Markdown takes everything as text."""
    line = one_line(str(text))
    fence = "`" * max(map(len, re.findall("`+", line)), default=0)
    return f"{fence}` {line} `{fence}" if fence else f"`{line}`"
