"""The lines that say what a run trains on."""

from gradgate.formats.tokenizer_config import LEARNT_FALLBACK, chat_templates
from gradgate.terminal import say
from gradgate.training.corpus import Corpus
from gradgate.training.data_plan import RunData
from gradgate.training.example_set import ExampleSet
from gradgate.training.settings import Settings


def show_data(run: RunData, settings: Settings) -> None:
    data = run.training
    if isinstance(data, Corpus):
        say(f"Data   {data.training.size:,} tokens to train on, {data.held_out.size:,} held out")
    else:
        say(f"Data   {_sizes(data, 'train on')}")
        if LEARNT_FALLBACK in run.companions and not chat_templates(run.companions):
            say("Chat   the plain template, since the model has none")
    if run.evaluation:
        say(f"Eval   {_sizes(run.evaluation, 'score')}")
    tokens = f"{'' if isinstance(data, Corpus) else 'up to '}{settings.seq_len} tokens"
    epochs = settings.steps / data.steps_per_epoch(settings)
    say(f"Steps  {settings.steps:,} of {settings.rows_per_step} x {tokens} ({epochs:.2f} epochs)")


def cuts(data: ExampleSet) -> str:
    return f"{data.dropped:,} dropped and {data.truncated:,} truncated at --seq-len {data.seq_len}"


def _sizes(data: ExampleSet, purpose: str) -> str:
    sizes = f"{data.trained:,} tokens to {purpose} in {len(data.examples):,} examples"
    return f"{sizes}; {cuts(data)}" if data.dropped or data.truncated else sizes
