"""Finding the harness's tasks by name, and running them."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable, make_table

from gradgate.evaluation.harness.model import GradgateLM
from gradgate.inference import LazyModel
from gradgate.options.base import did_you_mean
from gradgate.options.inference import EvalOptions
from gradgate.oracle.spec.errors import GradgateError


def run_tasks(model: LazyModel, options: EvalOptions) -> dict[str, Any]:
    """Return the harness's results, as plain JSON values."""
    wanted, lm = options.tasks or (), GradgateLM(model, options)
    if options.include_path and not options.include_path.is_dir():
        raise GradgateError(f"--include-path {options.include_path} is not a folder.")
    # Indexing the harness's own thousands of files takes many seconds.
    tasks = _Tasks(options, include_defaults=False)
    if not all(name in tasks.all_subtasks or _is_file(name) for name in wanted):
        tasks = _Tasks(options, include_defaults=True)
    with redirect_stdout(sys.stderr):
        results = simple_evaluate(
            lm,
            tasks=tasks.matching(wanted),
            task_manager=tasks,
            num_fewshot=options.num_fewshot,
            limit=options.limit,
            system_instruction=options.system,
            apply_chat_template=options.apply_chat_template or bool(options.chat_template),
            log_samples=options.log_samples,
            confirm_run_unsafe_code=options.confirm_run_unsafe_code,
            torch_random_seed=None,
        )
    return json.loads(json.dumps(results, default=handle_non_serializable))


def table_of(results: dict[str, Any]) -> str:
    return make_table(results).rstrip()


class _Tasks(TaskManager):  # type: ignore[misc]
    """The harness's index of tasks, with errors for what the user can mend."""

    def __init__(self, options: EvalOptions, include_defaults: bool) -> None:
        super().__init__(include_path=options.include_path, include_defaults=include_defaults)
        self._runs_unsafe_code = options.confirm_run_unsafe_code

    def matching(self, patterns: Sequence[str]) -> list[str]:
        names: list[str] = []
        for pattern in patterns:
            if not (found := [pattern] if _is_file(pattern) else self.match_tasks([pattern])):
                hint = did_you_mean(pattern, self.all_tasks) or (
                    "`lm-eval ls tasks` lists the harness's, and --include-path adds your own."
                )
                raise GradgateError(f"There is no task {pattern}; {hint}")
            names += found
        return list(dict.fromkeys(names))

    def load(self, names: Sequence[str]) -> dict[str, Any]:
        known = ((name, self.task_index[name].cfg) for name in names if name in self.task_index)
        self._refuse(name for name, config in known if config and config.get("unsafe_code"))
        try:
            loaded = super().load(names)
        except Exception as error:  # of a task's file, its data or a package that it imports
            cause = f"{type(error).__name__}: {str(error).strip().removesuffix('.')}"
            raise GradgateError(f"The harness cannot load {', '.join(names)} ({cause}).") from error
        self._refuse(name for name, x in loaded["tasks"].items() if getattr(x, "UNSAFE_CODE", None))
        return loaded

    def _refuse(self, unsafe: Iterable[str]) -> None:
        if not self._runs_unsafe_code and (name := next(iter(unsafe), None)):
            raise GradgateError(
                f"The task {name} runs code that the model writes; give "
                "--confirm-run-unsafe-code to allow that."
            )


def _is_file(name: str) -> bool:
    return name.endswith(".yaml") and Path(name).is_file()
