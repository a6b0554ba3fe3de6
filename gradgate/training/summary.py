"""The lines that describe a run: its model, its data, where it starts and what it leaves."""

import math
from dataclasses import replace

import numpy as np

from gradgate.backends import Backend
from gradgate.data.chat.fallbacks import name_of_form
from gradgate.formats.huggingface.tokenizer_config import LEARNT_FALLBACK, chat_templates
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.parameters import parameter_count, trainable_table
from gradgate.terminal import plural, say
from gradgate.training.batches.corpus import Corpus
from gradgate.training.batches.example_set import ExampleSet
from gradgate.training.batches.mixing import MixedCorpus, MixedExamples
from gradgate.training.identity import is_extended
from gradgate.training.planning.data_plan import RunData
from gradgate.training.planning.plan import Plan
from gradgate.training.saving.saves import Saves
from gradgate.training.settings import Settings

FEW_STEPS = 30


def show_plan(plan: Plan, backend: Backend, group: object, ranks: int) -> None:
    """Show the model, the data, the back end and, if any `ranks` were launched, their group."""
    show_model(plan.config)
    _show_data(plan.data, plan.settings)
    show_optimizer(plan.config, plan.settings)
    say(f"Using  {backend}")
    if ranks:
        settings = plan.settings.dealt_to(ranks)
        fewest, more = divmod(settings.micro_batches, ranks)
        batches = f"{fewest} or {fewest + 1}" if more else fewest
        say(f"Ranks  {group}; each takes {batches} x {settings.batch_size} rows of a step")


def show_start(saves: Saves, resume: bool) -> None:
    if saves.latest:
        step, saved, settings = saves.progress.step + 1, saves.progress.identity, saves.settings
        say(f"Resuming from {saves.latest}, at step {step}.")
        if saved.get("steps", settings.steps) != settings.steps:
            change = "extended" if is_extended(saved, settings.steps) else "shortened"
            say(
                f"The run is {change} from {saved['steps']:,} to {settings.steps:,} steps, and "
                f"goes on at that schedule's rate of {settings.lr_at(step):.2e}."
            )
        if saves.held_out_data_changed:
            say("The held-out data has changed, so later losses are compared only with each other.")
    elif resume:
        say(f"{saves.folder.path} has no checkpoint yet, so the run starts from step 1.")


def show_results(saves: Saves) -> None:
    if saves.best and saves.best[1] != saves.latest:
        loss, path = saves.best
        say(f"The best checkpoint is not the last but {path}, with held-out loss {loss:.4f}.")
    if saves.folder.adapter_path.exists():
        say(f"The adapter is in {saves.folder.adapter_path}, in PEFT's format.")


def show_model(config: ModelConfig) -> None:
    trained = sum(parameter.size for parameter in trainable_table(config).values())
    own = parameter_count(replace(config, lora=None, train_only=None))
    held = f"projections in {config.quantize}" if config.quantize else "frozen"
    held = "all trained" if config.trains_base else held
    layers = config.layer_summary + (
        "" if config.trains_base and config.train_only else f", {held}"
    )
    say(f"Model  {config.title}, {own:,} parameters: width {config.width}, {layers}")
    if lora := config.lora:
        stabilized = ", rank-stabilised" if lora.rank_stabilized else ""
        rows = f", and the rows of {plural(len(lora.tokens), 'token')}" if lora.tokens else ""
        whole = f"; also the {' and the '.join(lora.saved_modules)}" * bool(lora.saved_modules)
        dropout = f", dropout {lora.dropout:g}" * bool(lora.dropout)
        say(
            f"LoRA   {trained:,} parameters on {','.join(lora.targets)}: "
            f"rank {lora.rank}, alpha {lora.alpha:g}{stabilized}{dropout}{rows}{whole}"
        )
    elif config.train_only:
        part = "the starting state" if config.has_state else "the attention blocks"
        say(f"Only   {trained:,} parameters are trained: {part}")


def show_optimizer(config: ModelConfig, settings: Settings) -> None:
    """Say what Muon takes, if it was chosen."""
    if settings.optimizer == "muon":
        table, matrices = trainable_table(config), settings.optimizer_type.matrices(config)
        own = sum(table[name].size for name in matrices)
        rest = sum(parameter.size for parameter in table.values()) - own
        say(f"Muon   {own:,} parameters" + f", and AdamW the other {rest:,}" * bool(rest))


def _show_data(run: RunData, settings: Settings) -> None:
    data = run.training
    if isinstance(data, Corpus):
        say(f"Data   {data.training.size:,} tokens to train on, {data.held_out.size:,} held out")
    else:
        say(f"Data   {_sizes(data, 'train on')}")
        if data.packed:
            say(f"Packed {_packing(data, settings)}")
        if (learnt := run.model_files.get(LEARNT_FALLBACK)) and not chat_templates(run.model_files):
            say(f"Chat   {name_of_form(learnt)}, since the model has no template of its own")
    if isinstance(data, MixedCorpus | MixedExamples):
        _show_mix(data, settings)
    if run.evaluation:
        say(f"Eval   {_sizes(run.evaluation, 'score')}")
    if run.left_out:
        say(f"Eval   {run.left_out:,} left out of the held-out data, as also trained on")
    tokens = f"{'' if isinstance(data, Corpus) else 'up to '}{settings.seq_len} tokens"
    epochs = settings.steps / data.steps_per_epoch(settings)
    say(f"Steps  {settings.steps:,} of {settings.rows_per_step} x {tokens} ({epochs:.2f} epochs)")


def _show_mix(data: MixedCorpus | MixedExamples, settings: Settings) -> None:
    """Show each source's real share, and how often the run goes through it."""
    passes = np.divide(data.mix.quotas, data.mix.sizes)
    if isinstance(data, MixedCorpus):
        counts = {"tokens": np.array(data.mix.quotas)}
    else:
        counts = {
            "examples": passes * [len(part.examples) for part in data.parts],
            "trained tokens": passes * [part.trained for part in data.parts],
        }
    passes *= settings.steps / data.steps_per_epoch(settings)
    for at, each in enumerate(data.ingredients):
        shares = " and ".join(f"{n[at] / n.sum():.1%} of the {unit}" for unit, n in counts.items())
        say(f"Mix    {shares} from {each.name} ({passes[at]:.2f} passes)")


def cuts(data: ExampleSet) -> str:
    dropped, truncated = data.examples.dropped, data.examples.truncated
    return f"{dropped:,} dropped and {truncated:,} truncated at --seq-len {data.seq_len}"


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
    apart = math.ceil(data.epoch_examples / settings.rows_per_step)
    if steps < min(FEW_STEPS, apart):
        line += f". That leaves only {plural(steps, 'step')} an epoch; --no-pack gives {apart:,}"
    return line


def _sizes(data: ExampleSet, purpose: str) -> str:
    sizes = f"{data.trained:,} tokens to {purpose} in {plural(len(data.examples), 'example')}"
    return f"{sizes}; {cuts(data)}" if data.examples.dropped or data.examples.truncated else sizes
