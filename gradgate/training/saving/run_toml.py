"""A run's `run.toml`: its options, with the defaults that it took."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import tomli_w

from gradgate.training.batches.example_set import ExampleSet
from gradgate.training.config_file import KEYS, anchored
from gradgate.training.planning.plan import Plan
from gradgate.training.presets import DEFAULT_PRESET
from gradgate.training.request import Request


def run_toml(request: Request, plan: Plan, backend: str) -> str:
    """The file's text. Paths are absolute, but for the rows' files, which the folder keeps."""
    config, copied = request.options, request.rows.names
    values = {name: getattr(config, name) for name in KEYS} | asdict(plan.settings)
    values |= dict.fromkeys(request.inherited)  # as when it began
    values |= {"backend": backend, "out": None, "resume": None, "epochs": None}
    if config.model is None:
        values["preset"] = config.preset or DEFAULT_PRESET
    elif plan.source.checkpoint and not plan.began:  # another run's newest or best may change
        values["model"] = str(plan.source.checkpoint)
    if lora := plan.config.lora:
        values |= {"lora_rank": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout}
        values |= {"lora_targets": ",".join(lora.targets), "rank_stabilized": lora.rank_stabilized}
    if isinstance(data := plan.data.training, ExampleSet):
        is_narrower = data.packed and data.width < data.seq_len
        values |= {"pack": data.packed, "pack_len": data.width if is_narrower else None}
    if (scored := plan.data.evaluation) and scored.seq_len != plan.settings.seq_len:
        values["eval_seq_len"] = scored.seq_len
    if not (plan.data.has_held_out or config.sample_prompts):
        values["eval_every"] = None

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return [path.name if path in copied else plain(name, path) for path in value]
        value = anchored(name, value, Path())
        return str(value) if isinstance(value, Path) else value

    return tomli_w.dumps({n: plain(n, values[n]) for n in KEYS if values[n] not in (None, ())})
