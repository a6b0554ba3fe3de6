"""The lines that say what a run trains on."""

import math

from gradgate.data.chat.fallbacks import name_of_form
from gradgate.formats.huggingface.tokenizer_config import LEARNT_FALLBACK, chat_templates
from gradgate.terminal import say
from gradgate.training.batches.corpus import Corpus
from gradgate.training.batches.example_set import ExampleSet
from gradgate.training.planning.data_plan import RunData
from gradgate.training.settings import Settings

FEW_STEPS = 30


def show_data(run: RunData, settings: Settings) -> None:
    data = run.training
    if isinstance(data, Corpus):
        say(f"Data   {data.training.size:,} tokens to train on, {data.held_out.size:,} held out")
    else:
        say(f"Data   {_sizes(data, 'train on')}")
        if data.packed:
            say(f"Packed {_packing(data, settings)}")
        if (learnt := run.companions.get(LEARNT_FALLBACK)) and not chat_templates(run.companions):
            say(f"Chat   {name_of_form(learnt)}, since the model has no template of its own")
    if run.evaluation:
        say(f"Eval   {_sizes(run.evaluation, 'score')}")
    if run.left_out:
        say(f"Eval   {run.left_out:,} left out of the held-out data, as also trained on")
    tokens = f"{'' if isinstance(data, Corpus) else 'up to '}{settings.seq_len} tokens"
    epochs = settings.steps / data.steps_per_epoch(settings)
    say(f"Steps  {settings.steps:,} of {settings.rows_per_step} x {tokens} ({epochs:.2f} epochs)")


def cuts(data: ExampleSet) -> str:
    dropped, truncated = data.examples.dropped, data.examples.truncated
    return f"{dropped:,} dropped and {truncated:,} truncated at --seq-len {data.seq_len}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _packing(data: ExampleSet, settings: Settings) -> str:
    line = f"into {plural(data.rows, 'row')}"
    if longer := sum(
        n for length, n in data.examples.totals.lengths.items() if length > data.width
    ):
        line += f" of {data.width:,} tokens, or more for {plural(longer, 'longer example')}"
    else:
        line += f" of {data.width:,} tokens" if data.width < data.seq_len else ""
        line += f"; {data.real_share(settings.batch_size):.1%} of the positions are real tokens"
    steps = data.steps_per_epoch(settings)
    apart = math.ceil(len(data.examples) / settings.rows_per_step)
    if steps < min(FEW_STEPS, apart):
        line += f". That leaves only {plural(steps, 'step')} an epoch; --no-pack gives {apart:,}"
    return line


def _sizes(data: ExampleSet, purpose: str) -> str:
    sizes = f"{data.trained:,} tokens to {purpose} in {plural(len(data.examples), 'example')}"
    return f"{sizes}; {cuts(data)}" if data.examples.dropped or data.examples.truncated else sizes
