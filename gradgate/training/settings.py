"""The numbers that steer a run."""

import math
from dataclasses import dataclass, replace

from gradgate.options.base import Options
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.optimizers import BY_NAME, AdamW, Optimizer, OptimizerName
from gradgate.training.schedules import FINAL_SHARE, Schedule, share_of_peak


@dataclass(frozen=True)
class Settings:
    """A run's sizes and rates, once each has been chosen. The defaults are RWKV-LM's.

    Each field but `eps` and `l2wrap` is the option of the same name. A step has the rows of so
    many `ranks`, however many really take it.
    """

    steps: int
    batch_size: int
    seq_len: int
    lr: float
    accumulation_steps: int = 1
    warmup_steps: int = 10
    weight_decay: float = AdamW.weight_decay
    seed: int = 0
    eval_every: int = 100
    save_every: int = 1000
    betas: tuple[float, float] = AdamW.beta1, AdamW.beta2
    eps: float = AdamW.eps
    l2wrap: bool = True
    ranks: int = 1
    optimizer: OptimizerName = "adamw"
    max_grad_norm: float = AdamW.max_grad_norm
    schedule: Schedule = "cosine"
    final_lr: float | None = None
    decay_steps: int | None = None

    def __post_init__(self) -> None:
        if self.decay_steps and self.schedule != "wsd":
            raise GradgateError("--decay-steps is for --schedule wsd.")
        if self.final_lr is not None and self.schedule == "constant":
            raise GradgateError("--schedule constant keeps --lr, so leave --final-lr out.")
        if self.final_lr and self.final_lr > self.lr:
            raise GradgateError(
                f"--final-lr is a rate, and must be at most --lr, {self.lr:g}, not "
                f"{self.final_lr:g}."
            )
        if self.rows_per_step * self.seq_len >= 2**31:
            where = f" on {self.ranks:,} ranks" if self.ranks > 1 else ""
            raise GradgateError(
                "--batch-size, --accumulation-steps and --seq-len make a step of "
                f"{self.rows_per_step * self.seq_len:,} tokens{where}, but the limit is 2^31 - 1."
            )

    @property
    def micro_batches(self) -> int:
        return self.accumulation_steps * self.ranks

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.micro_batches

    @property
    def optimizer_type(self) -> type[Optimizer]:
        return BY_NAME[self.optimizer]

    def overridden_by(self, options: Options) -> "Settings":
        """These settings, with each that the options give in its place."""
        return replace(self, **{n: v for n, v in vars(options).items() if n in vars(self)})

    def dealt_to(self, ranks: int) -> "Settings":
        """The same rows in equal shares for so many ranks, if they divide, in no larger batches."""
        share, left = divmod(self.rows_per_step, ranks)
        if left:
            return self
        size = next(size for size in range(min(self.batch_size, share), 0, -1) if not share % size)
        return replace(self, batch_size=size, accumulation_steps=share // size, ranks=ranks)

    def saves_at(self, step: int) -> bool:
        return step == self.steps or step % self.save_every == 0

    def evaluates_at(self, step: int) -> bool:
        return self.saves_at(step) or step % self.eval_every == 0

    def lr_at(self, step: int) -> float:
        """The rate of a step, counted from 1."""
        final = FINAL_SHARE if self.final_lr is None or not self.lr else self.final_lr / self.lr
        lengths = self.steps, self.warmup_steps
        return self.lr * share_of_peak(self.schedule, step, *lengths, final, self.decay_steps)

    def optimizer_at(self, step: int) -> Optimizer:
        longest = self.max_grad_norm or math.inf
        return self.optimizer_type(
            self.lr_at(step), *self.betas, self.eps, self.weight_decay, longest
        )
