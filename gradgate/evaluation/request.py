"""What `eval` is asked for: the loss on data, or scores on lm-evaluation-harness's tasks."""

from importlib.util import find_spec

from gradgate.options.base import flag_of
from gradgate.options.inference import EvalOptions
from gradgate.oracle.spec.errors import GradgateError

_FOR_DATA = ("columns", "skip_bad_rows")
_FOR_TASKS = (
    "include_path",
    "num_fewshot",
    "apply_chat_template",
    "thinking",
    "log_samples",
    "confirm_run_unsafe_code",
)


def check_request(options: EvalOptions, has_data: bool) -> None:
    """Refuse both and neither, an option of the other, and tasks without the harness."""
    if not (has_data or options.tasks):
        raise GradgateError("Give a data file to score, or --tasks for lm-evaluation-harness.")
    if has_data and options.tasks:
        raise GradgateError("Give either data or --tasks, not both.")
    others, other = (_FOR_TASKS, "--tasks") if has_data else (_FOR_DATA, "data files")
    if given := [name for name in others if name in vars(options)]:
        raise GradgateError(f"{flag_of(given[0])} is only for {other}.")
    if options.thinking is not None and not (options.apply_chat_template or options.chat_template):
        raise GradgateError("--thinking is the chat template's; give --apply-chat-template.")
    if options.tasks and not find_spec("lm_eval"):
        raise GradgateError(
            "--tasks needs lm-evaluation-harness: install gradgate's extra lm-eval."
        )
