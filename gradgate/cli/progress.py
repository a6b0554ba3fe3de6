"""What `train` and `eval` show: a live bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gradgate.backends import Backend
from gradgate.formats.tokenizer_config import LEARNT_FALLBACK, chat_templates
from gradgate.terminal import note, say
from gradgate.training.corpus import Corpus
from gradgate.training.example_set import ExampleSet
from gradgate.training.loop import StepRecord
from gradgate.training.plan import Plan
from oracle.spec.batch import Batch
from oracle.spec.config import RwkvConfig
from oracle.spec.parameters import parameter_count, trainable_table
from oracle.spec.transformer import TransformerConfig


def show_plan(plan: Plan, backend: Backend) -> None:
    config, data, settings = plan.config, plan.data, plan.settings
    if isinstance(config, RwkvConfig):
        _show_rwkv(config)
    else:
        _show_transformer(config)
    if isinstance(data, Corpus):
        say(f"Data   {data.training.size:,} tokens to train on, {data.held_out.size:,} held out")
    else:
        say(f"Data   {_sizes(data, 'train on')}")
        if LEARNT_FALLBACK in plan.source.companions and not chat_templates(plan.source.companions):
            say("Chat   the plain template, since the model has none")
    if plan.eval_data:
        say(f"Eval   {_sizes(plan.eval_data, 'score')}")
    tokens = f"{'' if isinstance(data, Corpus) else 'up to '}{settings.seq_len} tokens"
    epochs = settings.steps / data.steps_per_epoch(settings)
    say(f"Steps  {settings.steps:,} of {settings.rows_per_step} x {tokens} ({epochs:.2f} epochs)")
    say(f"Using  {backend}")


def cuts(data: ExampleSet) -> str:
    return f"{data.dropped:,} dropped and {data.truncated:,} truncated at --seq-len {data.seq_len}"


def _sizes(data: ExampleSet, purpose: str) -> str:
    sizes = f"{data.trained:,} tokens to {purpose} in {len(data.examples):,} examples"
    return f"{sizes}; {cuts(data)}" if data.dropped or data.truncated else sizes


def _show_rwkv(config: RwkvConfig) -> None:
    name, attention = "RWKV-7", ""
    if config.attention_blocks:
        reach = f"chunk {config.chunk}, top-k {config.top_k}" if config.top_k else "dense"
        name, attention = "RWKV-X", f" and {config.attention_blocks} attention ({reach})"
    say(
        f"Model  {name}, {parameter_count(config):,} parameters: width {config.width}, "
        f"{config.rwkv_blocks} RWKV blocks{attention}"
    )


def _show_transformer(config: TransformerConfig) -> None:
    trained = sum(parameter.size for parameter in trainable_table(config).values())
    own = parameter_count(config) - trained if config.lora else trained
    held = f"projections in {config.quantize}" if config.quantize else "frozen"
    say(
        f"Model  {config.family.title()}, {own:,} parameters: width {config.width}, "
        f"{config.layers} layers, {held if config.lora else 'all trained'}"
    )
    if lora := config.lora:
        stabilized = ", rank-stabilised" if lora.rank_stabilized else ""
        say(
            f"LoRA   {trained:,} parameters on {','.join(lora.targets)}: "
            f"rank {lora.rank}, alpha {lora.alpha:g}{stabilized}"
        )


def counted(batches: Iterable[Batch], tokens: int) -> Iterator[Batch]:
    """The same batches, behind a bar that counts their trained tokens."""
    with _bar(transient=True) as bar:
        task = bar.add_task("tokens", total=tokens)
        for batch in batches:
            yield batch
            bar.advance(task, batch.trained)


def follow(records: Iterable[StepRecord], steps: int, log_every: int) -> None:
    """Show each step as it is taken."""
    on_terminal, bar = sys.stdout.isatty(), _bar()
    task = bar.add_task("", total=steps)
    skipped = 0
    with bar:
        for record in records:
            status = f"loss {record.loss:.4f}  {record.tokens_per_s:,.0f} tokens/s"
            bar.update(task, completed=record.step, description=status)
            where = f"step {record.step:>{len(str(steps))}}/{steps}"
            if not on_terminal and (record.step % log_every == 0 or record.step in (1, steps)):
                say(f"{where}  {status}  lr {record.lr:.2e}  grad norm {record.grad_norm:.3f}")
            if not record.tokens:
                note(f"Step {record.step} was skipped: it has no token to train on.")
            elif not record.applied:
                skipped += 1
                note(f"Step {record.step} was skipped: its loss or gradient is not finite.")
            if record.held_out_loss is not None:
                say(f"{where}  held-out loss {record.held_out_loss:.4f}")
            if record.checkpoint:
                say(f"{where}  saved {record.checkpoint}")
    if skipped:
        note(f"{skipped} of {steps} steps were skipped and changed nothing; try a lower --lr.")


def _bar(transient: bool = False) -> Progress:
    return Progress(
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(soft_wrap=True),
        refresh_per_second=4,
        transient=transient,
        redirect_stderr=sys.stderr.isatty(),
        disable=not sys.stdout.isatty(),
    )
