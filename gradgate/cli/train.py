"""`gradgate train`."""

from typer import Context

from gradgate.distributed.launch import become_mpirun
from gradgate.distributed.relay import outliving_the_output
from gradgate.signals import SIGNALLED, Interrupted
from gradgate.terminal import optional_output
from gradgate.training.config import TrainConfig


def train(context: Context, options: TrainConfig) -> int:
    """Pre-train a model, or fine-tune one: whole, LoRA or QLoRA.

    Without any flag, a tiny model learns the text of Python's manual. Ctrl-C saves and stops.

    \b
    gradgate train --preset rwkvx-small --data book.txt --out run
    gradgate train --model Qwen/Qwen3-4B --data chats.jsonl --quantize nf4
    gradgate train --resume --out run
    """
    from gradgate.training.request import NeedsRanksError
    from gradgate.training.stages import training

    try:
        with optional_output(), training(options) as (_, steps):
            for _metrics in steps:
                pass
    except NeedsRanksError as needed:
        with outliving_the_output():
            become_mpirun(needed.gpus, context.obj)
    except Interrupted as stop:
        return SIGNALLED + stop.signal
    return 0
