"""`gradgate train`."""

from typer import Context

from gradgate.distributed.launch import become_mpirun, launched_ranks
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
    from gradgate.training.config_file import with_files

    if not launched_ranks(options.gpus) and (gpus := with_files(options).gpus or 1) > 1:
        with outliving_the_output():
            become_mpirun(gpus, context.obj)
    from gradgate.trainer import Trainer

    try:
        with optional_output(), Trainer(options) as trainer:
            for _ in trainer:
                pass
    except Interrupted as stop:
        return SIGNALLED + stop.signal
    return 0
