"""A run's options and metrics in Weights & Biases."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gradgate.files import atomic_write
from gradgate.formats.native.public_options import public_options
from gradgate.formats.native.run_folder import WANDB
from gradgate.oracle.spec.errors import GradgateError

PROJECT = "gradgate"
START_S, FINISH_S = 30, 60  # how long a server may keep the run waiting
_ID = "run-id"
# By default the client also uploads the output, the command line, the code and the machine's names.
_ONLY_WHAT_IS_LOGGED = {
    "console": "off",
    "disable_git": True,
    "host": "",
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def check_wandb() -> None:
    if not find_spec("wandb"):
        raise GradgateError("--wandb needs wandb: install gradgate's extra wandb.")


class WandbRun:
    """The W&B run of a `run`'s folder, which keeps its files and its id.

    W&B takes each step once, so one that is taken again after a crash keeps its first values.
    """

    def __init__(self, run: Path) -> None:
        import wandb

        limits = {"init_timeout": START_S, "finish_timeout": FINISH_S}
        own = wandb.setup().settings
        if own.mode == "online" and not wandb.login(prompt=False, verify=False):
            raise GradgateError("Nobody is logged in; run `wandb login`, or set WANDB_API_KEY.")
        id_path = run / WANDB / _ID
        self._run = wandb.init(
            dir=run,
            project=own.project or PROJECT,
            id=id_path.read_text() if id_path.exists() else None,
            resume="allow",
            reinit="create_new",  # a program's own run stays as it is
            config=public_options(run),
            settings=wandb.Settings(**_ONLY_WHAT_IS_LOGGED, **limits, quiet=True),
        )
        id_path.parent.mkdir(exist_ok=True)
        with atomic_write(id_path) as file:
            file.write(self._run.id.encode())
        self._last = self._run.summary.get("_step", 0)  # of a run that the server has

    def add(self, metrics: Mapping[str, Any]) -> None:
        if metrics["step"] > self._last:
            known = {key: x for key, x in metrics.items() if key != "step" and x is not None}
            self._run.log(known, step=metrics["step"], commit=True)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
