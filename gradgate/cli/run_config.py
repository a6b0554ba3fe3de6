"""A run's flags as TOML: reading them from under the typed ones, and saving them resolved."""

import difflib
import glob
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from typer import Context

from gradgate.cli.run_flags import RunFlags
from gradgate.formats.huggingface.hub import split_revision
from gradgate.formats.json_file import Fields
from gradgate.formats.native.run_folder import BEST, RESOLVED
from gradgate.formats.text import read_text
from gradgate.oracle.spec.errors import GradgateError

if TYPE_CHECKING:
    from gradgate.training.planning.plan import Plan

# A later choice of one takes back an earlier choice of the other.
_RIVALS = ({"steps", "epochs"}, {"preset", "model"}, {"held_out_tokens", "eval_data"})
_NAMES_OR_PATHS = ("model", "adapter", "tokenizer")
_TOKENIZER_NAMES = ("bytes", "world")
_KEYS = {name: hint for name, hint in RunFlags.__annotations__.items() if name != "config"}


def gather_flags(context: Context, values: Mapping[str, Any]) -> RunFlags:
    """The typed flags, over those of `--config`, over those saved with a run that resumes."""
    given = {name: value for name, value in values.items() if _was_typed(context, name)}
    if path := given.pop("config", None):
        given = _over(read_config(path), given)
    if not given.get("resume"):
        return RunFlags(**given)
    if "out" not in given:
        raise GradgateError("--resume needs --out, the folder of the run to go on with.")
    if os.path.exists(saved := given["out"] / RESOLVED):  # noqa: PTH110, as Path's can raise
        return RunFlags(**_over(read_config(saved), given))
    if given.keys() == {"out", "resume"}:  # the default run is hardly the one that was meant
        raise GradgateError(
            f"{given['out']} has no {RESOLVED} to resume from; check --out, or give the run's "
            "flags too."
        )
    return RunFlags(**given)


def read_config(path: Path) -> dict[str, Any]:
    """Its relative paths start from its own folder."""
    import tomllib

    try:
        parsed = tomllib.loads(read_text(path))
        table = Fields.parse(json.dumps(parsed, default=str), str(path))  # a date becomes text
    except (ValueError, RecursionError) as error:
        raise GradgateError(f"{path} is not valid TOML: {error}.") from None
    flags: dict[str, Any] = {}
    for key, value in table.values.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise GradgateError(f"{path} has the table [{key}], but every key belongs at the top.")
        if name not in _KEYS:
            near = difflib.get_close_matches(name.lower(), _KEYS, n=1)
            hint = f"did you mean {near[0]}?" if near else "the keys are the flags of train."
            raise GradgateError(f"{path} has the unknown key {key}; {hint}")
        if name in flags:
            raise GradgateError(f"{path} sets {name} twice.")
        flags[name] = _anchored(name, _checked(table, key, _KEYS[name]), path.parent)
    return flags


def resolved_config(flags: RunFlags, plan: "Plan", backend: str) -> str:
    """With the defaults that the run took, and with paths that hold from any folder."""
    import tomli_w

    from gradgate.training.batches.example_set import ExampleSet
    from gradgate.training.presets import DEFAULT_PRESET

    values = vars(flags) | asdict(plan.settings) | {"backend": backend}
    values |= dict.fromkeys(("out", "resume", "epochs"))
    if flags.model is None:
        values["preset"] = flags.preset or DEFAULT_PRESET
    elif plan.source.checkpoint and not plan.began:  # another run's newest or best may change
        values["model"] = str(plan.source.checkpoint)
    if lora := plan.config.lora:
        values |= {"lora_rank": lora.rank, "lora_alpha": lora.alpha}
        values |= {"lora_targets": ",".join(lora.targets), "rank_stabilized": lora.rank_stabilized}
    if isinstance(data := plan.data.training, ExampleSet):
        is_narrower = data.packed and data.width < data.seq_len
        values |= {"pack": data.packed, "pack_len": data.width if is_narrower else None}
    if (scored := plan.data.evaluation) and scored.seq_len != plan.settings.seq_len:
        values["eval_seq_len"] = scored.seq_len
    if not plan.data.has_held_out:
        values["eval_every"] = None
    chosen = {name: values[name] for name in _KEYS if values[name] is not None}
    return tomli_w.dumps({n: _plain(_anchored(n, v, Path())) for n, v in chosen.items()})


def starts_as_before(flags: RunFlags, run: Path) -> bool:
    """Whether --model and --adapter name the places that the run's config does, or their run."""
    saved = read_config(run / RESOLVED) if (run / RESOLVED).exists() else {}

    def is_same(now: str | None, before: str | None) -> bool:
        if not (now and before):
            return now == before
        place = Path(now).parent if Path(now).name == BEST else Path(now)
        return place.resolve() in (earlier := Path(before).resolve(), earlier.parent)

    return is_same(flags.model, saved.get("model")) and is_same(flags.adapter, saved.get("adapter"))


def _was_typed(context: Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _over(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """A name on the Hub that is given again keeps its earlier revision."""
    displaced = {name for rivals in _RIVALS if rivals & later.keys() for name in rivals}
    if "model" in displaced and later.get("model") != earlier.get("model"):
        displaced.add("revision")
    if later.get("adapter") == split_revision(earlier.get("adapter", ""))[0]:
        later = {name: value for name, value in later.items() if name != "adapter"}
    return {name: value for name, value in earlier.items() if name not in displaced} | dict(later)


def _checked(table: Fields, key: str, hint: Any) -> Any:
    """The value, held to its flag's type and range."""
    kind, option = get_args(hint)
    if NoneType in get_args(kind):
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        if (choice := table.get(key, str)) not in get_args(kind):
            table.refuse(key, f"it must be one of {', '.join(get_args(kind))}")
        return choice
    if kind in (int, float, bool):
        number = kind(table.get(key, kind))
        if option.min is not None and number < option.min:
            table.refuse(key, f"it must be at least {option.min}")
        return number

    many = get_origin(kind) is list
    listed = many and isinstance(table.values[key], list)
    texts = table.get(key, list) if listed else [table.get(key, str)]
    if not (texts and all(texts)) or "\0" in "".join(texts):
        table.refuse(key, "that names nothing")
    if not all(os.fsdecode(t.encode(sys.getfilesystemencoding(), "replace")) == t for t in texts):
        table.refuse(key, "this locale cannot spell that; use a UTF-8 one")
    return list(map(Path, texts)) if many else kind(texts[0])


def _anchored(name: str, value: Any, folder: Path) -> Any:
    """With each path absolute. What may be a name on the Hub is a path only if it exists."""
    if isinstance(value, list):
        return [_anchored(name, item, folder) for item in value]
    is_name = name not in _NAMES_OR_PATHS or (name == "tokenizer" and value in _TOKENIZER_NAMES)
    if is_name and not isinstance(value, Path):
        return value
    given = os.path.expanduser(value)  # noqa: PTH111, as Path's can raise
    path = folder.resolve() / given
    if os.path.lexists(path):
        return type(value)(Path(os.path.realpath(path.parent), path.name))
    if name in ("data", "eval_data") and glob.escape(given) != given:
        return Path(glob.escape(str(folder.resolve())), given)
    return path if isinstance(value, Path) else value


def _plain(value: Any) -> Any:
    """With each path as text, for TOML."""
    if isinstance(value, list):
        return list(map(_plain, value))
    return str(value) if isinstance(value, Path) else value
