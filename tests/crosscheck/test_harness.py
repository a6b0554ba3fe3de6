"""SmolLM2's answers and scores in lm-evaluation-harness, against those of its `hf` model."""

import pytest
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import gradgate
from tests.crosscheck.peer_models import peer_model
from tests.gradgate_.models import SMOLLM2
from tests.gradgate_.tasks import write_task


@pytest.fixture(scope="module")
def models():
    return gradgate.load(SMOLLM2, backend="cpu", precision="strict"), peer_model(SMOLLM2)


@pytest.fixture(autouse=True)
def shortcuts(monkeypatch):
    """Describing the environment, and chrF's standard error, take longer than the tasks."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *_, **__: 0.0)


def scores(results, task):
    return {metric: x for metric, x in results["results"][task].items() if not isinstance(x, str)}


def answers(results, task):
    return [x for sample in results["samples"][task] for x in sample["filtered_resps"]]


@pytest.mark.parametrize(
    ("seq_len", "options", "changes"),
    [
        (24, {"limit": 3, "num_fewshot": 1}, {}),  # which cuts every kind of prompt
        (None, {"limit": 2, "apply_chat_template": True}, {"gen_prefix": "It is"}),
    ],
    ids=["cut", "chat"],
)
def test_smollm2_answers_as_in_transformers(models, tmp_path, seq_len, options, changes):
    names = [write_task(tmp_path, "choice").stem, write_task(tmp_path, "reply", **changes).stem]
    names.append(write_task(tmp_path, "text", num_fewshot=0).stem)
    ours = models[0].evaluate(
        tasks=names, include_path=tmp_path, seq_len=seq_len, log_samples=True, **options
    )
    theirs = simple_evaluate(
        HFLM(models[1], max_length=seq_len, batch_size=4),
        tasks=names,
        task_manager=TaskManager(include_path=tmp_path, include_defaults=False),
        **options,
    )
    assert answers(ours, "reply") == answers(theirs, "reply")
    assert answers(ours, "text") == pytest.approx(answers(theirs, "text"), abs=1e-3)
    for own, other in zip(answers(ours, "choice"), answers(theirs, "choice"), strict=True):
        assert own == [pytest.approx(other[0], abs=1e-3), other[1]]
    for name in names:
        assert scores(ours, name) == pytest.approx(scores(theirs, name), rel=1e-5)
    assert ours["results"]["reply"]["chrf,none"] > 0
