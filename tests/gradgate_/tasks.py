"""Small tasks for lm-evaluation-harness, of each kind of request, in local files."""

import json

from tests.gradgate_.chats import write_rows

ROWS = [
    {"country": "France", "choices": ["Paris", "Rome", "a small village near Berlin"], "gold": 0},
    {"country": "Japan", "choices": ["São Paulo", "Tokyo", "Lima"], "gold": 1},
    {"country": "Australia", "choices": ["Sydney", "Oslo", "Canberra"], "gold": 2},
    {"country": "the United Kingdom", "choices": ["Leeds", "London", "Cairo"], "gold": 1},
]
QUESTION = "Question: What is the capital of {{country}}?\nAnswer:"
KINDS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": QUESTION,
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "reply": {
        "output_type": "generate_until",
        "doc_to_text": QUESTION,
        "doc_to_target": "{{choices[gold]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
    "text": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{% for x in choices %}Is {{x}} the capital of {{country}}? {% endfor %}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


def write_task(folder, name, kind=None, **changes):
    """Write a task's file and its data into the folder, and return the file's path."""
    folder.mkdir(exist_ok=True)
    if not (rows := folder / "rows.jsonl").exists():
        write_rows(rows, *ROWS)
    files = {"data_files": {"test": str(rows)}, "cache_dir": str(folder / "cache")}
    data = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    config = {"task": name, **data, **KINDS[kind or name], **changes}
    (path := folder / f"{name}.yaml").write_text(json.dumps(config))  # which is YAML too
    return path
