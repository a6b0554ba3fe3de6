"""The harness's own command line, in which `--model gradgate` is known."""

from lm_eval.__main__ import cli_evaluate

import gradgate.evaluation.harness.model  # noqa: F401, as it registers the model

if __name__ == "__main__":
    cli_evaluate()
