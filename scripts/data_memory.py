"""Measure the memory and time that data takes, on made-up corpora of the given sizes. For Linux.

    python -m scripts.data_memory 100 1000 --tokenizer world
    python -m scripts.data_memory 100 1000 --model FOLDER

For each corpus, one process tokenises it as `train` would, and another finds it in the cache and
makes every batch of an epoch. No model is loaded, so the memory is the data's alone.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from gradgate.data.tokens.token_cache import VARIABLE
from gradgate.data.tokens.workers import cores
from gradgate.models import read_description
from gradgate.tokenization.tokenizer import tokenizer_for
from gradgate.training.config import TrainConfig
from gradgate.training.planning.data_plan import plan_data
from gradgate.training.planning.model_plan import plan_model
from gradgate.training.settings import Settings

SIZES = {"batch_size": 8, "seq_len": 2048}
HEADER = """\
| Data | MB | Trained tokens | Tokenising | Parent alone | Time | An epoch | Next start | A step |
|---|---|---|---|---|---|---|---|---|"""


def paragraphs() -> Iterator[str]:
    """Of 5 to 120 words, drawn from Python's manual and from numbers that seldom repeat."""
    rng = np.random.default_rng(0)
    manual = np.array(" ".join(topics.values()).split(), object)
    while True:
        words = rng.choice(manual, 120_000)
        words[::50] = list(map(str, rng.integers(10**6, size=words[::50].size)))
        yield from (" ".join(row[: rng.integers(5, 121)]) for row in words.reshape(-1, 120))


def write_corpus(path: Path, size: int) -> None:
    texts = paragraphs()
    with path.open("wb") as file:
        while file.tell() < size:
            turns = [{"role": role, "content": next(texts)} for role in ("user", "assistant")]
            text = "".join(turn["content"] + "\n\n" for turn in turns)
            row = json.dumps({"messages": turns}) + "\n" if path.suffix == ".jsonl" else text
            file.write(row.encode())


def use(path: Path, model: str | None, choice: str | None, whole_epoch: bool) -> dict[str, float]:
    """What the measured process does."""
    started = time.perf_counter()
    if model:
        tokenizer = tokenizer_for(source := read_description(model), choice)
    else:
        source, tokenizer, _ = plan_model(TrainConfig(preset="llama-tiny", tokenizer=choice))
    defaults = Settings(steps=1, lr=0, **SIZES)
    flags = TrainConfig(data=path, **SIZES, pack=True if path.suffix == ".jsonl" else None)
    data, settings = plan_data(flags, source, tokenizer, defaults)
    steps, trained = int(data.training.steps_per_epoch(settings)), data.identity["training tokens"]
    ready = time.perf_counter()
    if whole_epoch:
        for step in range(1, steps + 1):
            data.training.batches_at(step, settings)
    step_ms = 1000 * (time.perf_counter() - ready) / steps
    return {"tokens": int(trained), "s": ready - started, "ms": step_ms, "own": peak(os.getpid())}


def peak(process: int) -> float:
    """Its resident high-water mark in MiB, mapped pages included."""
    return int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def measure(path: Path, *flags: str) -> dict[str, float]:
    """With the sum of the peaks of a new process and of its workers."""
    itself = [sys.executable, "-m", "scripts.data_memory", *sys.argv[1:]]
    command = [*itself, "--use", str(path), *flags]
    environment, workers = os.environ | {VARIABLE: str(path.parent)}, {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):  # one has just ended
                children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
                for child in children.split():  # one that has yet to exec has its parent's peak
                    if b"gradgate.data.process" in Path(f"/proc/{child}/cmdline").read_bytes():
                        workers[child] = peak(int(child))
            time.sleep(0.02)
        if process.returncode:
            raise SystemExit(process.returncode)
        result = json.loads(process.communicate()[0])
    return result | {"all": result["own"] + sum(workers.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("megabytes", type=float, nargs="+")
    parser.add_argument("--model", help="a model, for its tokenizer and chat template")
    parser.add_argument("--tokenizer", help="a tokenizer.json, 'world' or 'bytes'")
    parser.add_argument("--folder", help="one on a disk, with room for 6 times the largest size")
    parser.add_argument("--use", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--epoch", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.use:
        print(json.dumps(use(given.use, given.model, given.tokenizer, given.epoch)))
        return

    print(f"{cores()} cores\n\n{HEADER}")
    for kind, name in (("plain text", "text.txt"), ("chat rows", "chats.jsonl")):
        for size in given.megabytes:
            with tempfile.TemporaryDirectory(dir=given.folder) as folder:
                write_corpus(path := Path(folder, name), int(size * 1e6))
                first, again = measure(path), measure(path, "--epoch")
            print(
                f"| {kind} | {size:,g} | {first['tokens']:,} | {first['all']:,.0f} MiB | "
                f"{first['own']:,.0f} MiB | {first['s']:.0f} s | {again['all']:,.0f} MiB | "
                f"{again['s']:.1f} s | {again['ms']:.1f} ms |",
                flush=True,
            )


if __name__ == "__main__":
    main()
