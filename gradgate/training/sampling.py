"""Printing a few samples at each evaluation, on the weights that the first rank trains."""

from collections.abc import Callable
from dataclasses import replace

from gradgate.backends import Backend
from gradgate.formats.native.metrics import Metrics
from gradgate.generation import Completion, Generator
from gradgate.inference import LazyModel
from gradgate.options.inference import GenerateOptions
from gradgate.oracle.spec.engine import Engine
from gradgate.oracle.spec.errors import GradgateError, OutOfMemoryError
from gradgate.terminal import note, say
from gradgate.training.batches.example_set import ExampleSet
from gradgate.training.config import SAMPLE_TOKENS, TrainConfig
from gradgate.training.planning.plan import Plan

_SHORT = "memory is short; give fewer --sample-prompts or --sample-tokens."


class Samples:
    """A run's --sample-prompts. They have its seed, so only the weights change what is drawn.

    They are a user's turns if the run trains on conversations, and otherwise texts to continue.
    """

    def __init__(self, plan: Plan, options: TrainConfig, backend: Backend) -> None:
        self._settings, self._texts = plan.settings, options.sample_prompts or ()
        data = plan.data.training
        source = replace(
            plan.source, tokenizer=plan.tokenizer.definition, seq_len=plan.settings.seq_len
        )
        self._model = LazyModel(source, lambda: backend)
        self._model.tokenizer = plan.tokenizer
        chosen = GenerateOptions(
            tokens=options.sample_tokens or SAMPLE_TOKENS,
            seed=plan.settings.seed,
            system=options.system,
            chat=isinstance(data, ExampleSet) and data.examples.has_conversation,
        )
        self._generator = Generator(self._model, chosen)
        self._prompts = list(map(self._generator.encoder.encode, self._texts))

    def printer(self, engine: Engine, stopping: Callable[[], object]) -> Callable[[Metrics], None]:
        """The callback that prints them. A failure to sample is only noted."""
        self._model.engine, steps = engine, self._settings.steps

        def show(metrics: Metrics) -> None:
            if not self._settings.evaluates_at(step := metrics["step"]) or stopping():
                return
            found: dict[int, Completion] = {}
            try:
                self._generator.complete_each(self._prompts, found.__setitem__)
            except (GradgateError, MemoryError) as error:
                is_short = isinstance(error, OutOfMemoryError | MemoryError)
                note(f"No samples at step {step}: {_SHORT if is_short else error}")
            self._model.drop_decoder()  # the run's memory was planned without it
            for number, completion in sorted(found.items()):
                where = f"step {step:>{len(str(steps))}}/{steps}"
                say(f"{where}  sample {self._texts[number]!r} -> {completion.text!r}")

        return show
