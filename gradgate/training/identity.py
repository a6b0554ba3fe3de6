"""What decides a run's bits, so that a resumed run can be held to the one that it continues."""

import hashlib
import json
import math
import shlex
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gradgate.backends import Backend
from gradgate.formats.native.checkpoint import read_progress
from gradgate.formats.native.run_folder import IDENTITY, RunFolder, checkpoints_in
from gradgate.models import Source
from gradgate.models.locations import Location
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.training.settings import Settings

Identity = Mapping[str, Any]

_FREE = ("eval_every", "save_every")  # settings that change no bit
_ROWS = ("batch_size", "accumulation_steps", "ranks")  # only their product must stay
_MACHINE = "machine"
_BASE = "digest of the base"
_START = "digest of the starting weights"
_TOKENS = "digest of the training tokens"
FIRST_OPTIMIZER = "adamw"  # of a run whose identity and run.toml name none
# What every run had before an option could change it, for the identities that do not say.
_ONCE_FIXED = {
    "optimizer": FIRST_OPTIMIZER,
    "max_grad_norm": 1.0,
    "schedule": "cosine",
    "final_lr": None,
    "decay_steps": None,
}
_ONCE_FIXED_OF_LORA = {
    "model lora tokens": [],
    "model lora dropout": 0.0,
    "model lora saved_modules": [],
}
_MOST_NAMED = 4


def identity_of(
    source: Source, tokenizer: Tokenizer, settings: Settings, others: Mapping[str, Any]
) -> Identity:
    """A run's identity, as flat JSON whose keys are the words that report a change."""
    parts = {
        "": {name: v for name, v in asdict(settings).items() if name not in _FREE} | dict(others),
        "model ": source.config.as_dict(),
        "digest of the ": {
            "base": source.base_digest,
            "starting weights": source.trained_digest(),
            "tokenizer": hashlib.sha256(tokenizer.definition.encode()).hexdigest(),
        },
    }
    as_saved = json.loads(json.dumps(parts))
    return dict(pair for prefix, part in as_saved.items() for pair in _flat(prefix, part))


def identity_in(folder: RunFolder) -> Identity:
    """The identity of a run that is continued, or else {}. `Saves.go_back` reports any damage."""
    if folder.continued:
        for path in reversed(checkpoints_in(folder.path)):
            with suppress(GradgateError):
                return read_progress(path).identity
        with suppress(GradgateError):
            return folder.identity()
    return {}


def belongs_to_a_run(location: Location) -> bool:
    """Whether it is a run's folder, or lies in one."""
    return any((folder / IDENTITY).exists() for folder in (Path(location), Path(location).parent))


def beginning_of(saved: Identity) -> Identity:
    """The keys that only the run's starting model and adapter can give."""
    return {key: saved.get(key) for key in (_BASE, _START)}


def began_from(saved: Identity, source: Source) -> bool:
    """Whether the run started from this model and adapter."""
    present = {_BASE: source.base_digest, _START: source.trained_digest()}
    return beginning_of(migrated(saved, present, source)) == present


def on_machine(identity: Identity, backend: Backend, ranks: int = 1) -> Identity:
    """Add the back end and the ranks, which may change at the price of other rounding."""
    where = backend.name
    if backend.runtime and backend.name == "cuda":
        timing = "without" if backend.runtime.tunes else "with"
        where += f" ({backend.runtime.device}) {timing} --deterministic"
    if ranks > 1:
        where += f" in {ranks} ranks"
    return {**identity, _MACHINE: where}


def choices_in(saved: Identity, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options not `given` that the run took from its data, its model or its preset."""
    choices: dict[str, Any] = {}
    if saved:  # whatever the default has become since
        choices["optimizer"] = saved.get("optimizer", FIRST_OPTIMIZER)
    if "packing" in saved:
        choices["pack"] = bool(saved["packing"])
    if given.get("model") and saved.get("model attention_blocks"):
        choices |= {"chunk": saved["model chunk"], "top_k": saved["model top_k"]}
    if "model lora rank" in saved:  # version 1 ignored a starting adapter's own
        choices["lora_dropout"] = saved.get("model lora dropout", 0.0)
    if given.get("adapter") and saved:
        choices["quantize"] = saved.get("model quantize") or "none"
    return {name: value for name, value in choices.items() if name not in given}


def ranks_of_a_step(saved: Identity, given: Mapping[str, Any], present: int) -> int:
    """The `ranks` of a run's settings, when so many are `present`.

    A resumed run takes whichever count keeps a step's rows under the `given` sizes, if any does.
    """
    wanted, rows, before = given.get("ranks", present), _rows(saved), saved.get("ranks", 1)
    if rows is None:
        return wanted
    sizes = {**saved, **given}
    return next((n for n in (wanted, present) if _rows({**sizes, "ranks": n}) == rows), before)


def migrated(saved: Identity, present: Identity, source: Source) -> Identity:
    """The saved identity in today's terms: version 1 had fewer options, and another digest."""
    saved = {**_ONCE_FIXED, **saved}
    if "beta2" in saved:
        saved["betas"] = [0.9, saved.pop("beta2")]
    if "model lora rank" in saved:
        saved = {**_ONCE_FIXED_OF_LORA, **saved}
    before = saved.get(_BASE)
    if before and source.digest and before == source.digest.of_version_1():
        return {**saved, _BASE: present[_BASE]}
    return saved


def check_same(saved: Identity, present: Identity, folder: Path, taken: int) -> None:
    """Refuse to resume a run whose identity has changed.

    A key that only the present one has came with a later version, and is passed over. So is the
    held-out data, which changes no weight. A run may get more steps. If its rate can stay at the
    peak, it may also get fewer, down to those it has `taken`.
    """
    free = [_MACHINE, *(_ROWS if _rows(saved) == _rows(present) else ())]
    can_shorten = present["schedule"] in ("constant", "wsd") and present["steps"] >= taken
    if can_shorten or is_extended(saved, present["steps"]):
        free.append("steps")
    changes = [
        _change(key, value, present.get(key))
        for key, value in saved.items()
        if key not in free and "held-out" not in key and value != present.get(key)
    ]
    if not changes:
        return
    more = f", and {len(changes) - _MOST_NAMED} more" if changes[_MOST_NAMED:] else ""
    listed = f"{', '.join(changes[:_MOST_NAMED])}{more}"
    if saved.get(_TOKENS) != present[_TOKENS] and checkpoints_in(folder):
        raise GradgateError(
            f"The run in {folder} was trained on other tokens than its data gives now ({listed}), "
            "since the data or a flag has changed, or this version reads it differently; undo "
            "that, or go on from its weights in a new run, with "
            f"--model {shlex.quote(str(folder))} and another --out."
        )
    raise GradgateError(
        f"This is not the run in {folder}: {listed}; undo that, or start a new run in another "
        "--out."
    )


def is_extended(saved: Identity, steps: int) -> bool:
    """Whether a run had fewer steps than these."""
    return type(saved.get("steps")) is int and saved["steps"] < steps


def warn_of_another_machine(saved: Identity, present: Identity) -> None:
    before, now = saved.get(_MACHINE), present[_MACHINE]
    if before != now:
        warnings.warn(
            f"The run was on {before} and goes on on {now}, so it will round differently from an "
            "unbroken one.",
            stacklevel=2,
        )
    elif saved.get("batch_size") != present["batch_size"]:
        message = "With another --batch-size, the run will round differently from an unbroken one."
        warnings.warn(message, stacklevel=2)


def _rows(identity: Identity) -> int | None:
    """The rows of a step, or None if the identity does not give them."""
    sizes = {"ranks": 1, **identity}
    if any(type(sizes.get(name)) is not int for name in _ROWS):
        return None
    return math.prod(sizes[name] for name in _ROWS)


def _flat(prefix: str, values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    pairs = []
    for name, value in values.items():
        key = prefix + name
        pairs += _flat(f"{key} ", value) if isinstance(value, dict) else [(key, value)]
    return pairs


def _change(key: str, before: Any, now: Any) -> str:
    if "digest" in key:
        return f"the {key} differs"
    return f"{key} was {json.dumps(before)} and is {json.dumps(now)}"
