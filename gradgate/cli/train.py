"""`gradgate train`: in this process, or as one of the ranks that a launcher started."""

import os
import signal
import traceback
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Context

from gradgate import __version__
from gradgate.cli.errors import COULD_NOT_RUN, complaint
from gradgate.cli.run_config import gather_flags
from gradgate.cli.run_flags import RunFlags, takes_run_flags
from gradgate.distributed.launch import become_mpirun, launched_ranks
from gradgate.distributed.ranks import Ranks
from gradgate.distributed.relay import outliving_the_output
from gradgate.formats.native.run_folder import RunFolder, dated_folder
from gradgate.oracle.spec.errors import GradgateError
from gradgate.signals import SIGNALLED
from gradgate.terminal import note, optional_output
from gradgate.training.presets import DEFAULT_PRESET

if TYPE_CHECKING:
    from gradgate.distributed.coordinator import Coordinator


@takes_run_flags
def train(context: Context, **values: Any) -> int:
    """Pre-train a model, or fine-tune one: whole, LoRA or QLoRA.

    Without any flag, a tiny model learns the text of Python's manual. Ctrl-C saves and stops.

    \b
    gradgate train --preset rwkvx-small --data book.txt --out run
    gradgate train --model Qwen/Qwen3-4B --data chats.jsonl --quantize nf4
    gradgate train --resume --out run
    """
    launched = 0 if values["gpus"] == 1 else launched_ranks()
    if not launched:
        flags = gather_flags(context, values)
        if flags.gpus and flags.gpus > 1:
            with outliving_the_output():
                become_mpirun(flags.gpus, context.obj)
        _choose_threads(flags)
        return _run(flags)
    ranks = Ranks(launched)
    try:
        return _as_rank(ranks, context, values)
    except KeyboardInterrupt:
        ranks.abort(SIGNALLED + signal.SIGINT)
    except BaseException as error:  # the others would wait for this rank for ever
        who = f"Rank {ranks.rank} on {ranks.machine}: " if ranks.rank else ""
        line = complaint(error)
        with suppress(OSError):  # nor may a broken stderr keep it from ending them
            if not line:
                traceback.print_exc()
            note(f"Error: {who}{line or repr(error)}")
        ranks.abort(COULD_NOT_RUN if line else 1)


def _as_rank(ranks: Ranks, context: Context, values: dict[str, Any]) -> int:
    commands = ranks.gather((__version__, values))
    if ranks.rank:
        from gradgate.distributed.worker import serve

        serve(ranks)
        return 0
    if any(repr(command) != repr(commands[0]) for command in commands):
        raise GradgateError(
            "The ranks differ in their flags or in gradgate's version; for separate runs, give "
            "each --gpus 1."
        )
    if values["gpus"] not in (None, ranks.count):
        raise GradgateError(f"--gpus is {values['gpus']}, but {ranks.count} ranks were started.")
    flags = gather_flags(context, values)
    if flags.gpus != ranks.count:  # the launcher comes before a config
        flags = replace(flags, gpus=None)
    _choose_threads(flags)

    from gradgate.distributed.coordinator import Coordinator

    status = _run(flags, team := Coordinator(ranks))
    team.dismiss()
    return status


def _choose_threads(flags: RunFlags) -> None:
    tiny = (flags.preset or DEFAULT_PRESET).endswith("-tiny")
    if tiny and flags.model is None and flags.tokenizer is None:
        # Products this small gain nothing from threads, and on a busy machine they spend most
        # of their time waiting for each other. NumPy reads this when it is first imported.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _run(flags: RunFlags, team: "Coordinator | None" = None) -> int:
    from gradgate.cli.run import run_in

    place = nullcontext(flags.out) if flags.out else dated_folder(Path("runs"))
    with optional_output(), place as path, RunFolder(path, flags.resume) as folder:
        return run_in(folder, flags, team)
