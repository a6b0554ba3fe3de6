"""Answering all prompts of a data file, and going on with that after an interruption."""

import hashlib
import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from gradgate.data.rows.files import find_held_out
from gradgate.formats.native.answers import Answers, as_line, opened_answers
from gradgate.generation.generator import Generator
from gradgate.generation.questions import Question, read_questions
from gradgate.generation.reading import Completion
from gradgate.options.base import flag_of
from gradgate.options.inference import AnswerOptions
from gradgate.oracle.spec.errors import GradgateError
from gradgate.progress import bar
from gradgate.terminal import note, plural, say

_COMPARED = (
    *("tokens", "samples", "temperature", "top_p", "sample_top_k", "min_p", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty", "stop", "stop_ids", "seed", "window"),
)
_DIGESTS = {
    "model": "the model differs",
    "data": "the data differs",
    "tokens of the prompts": "the prompts have other tokens, as with another --system or template",
}


def answer_file(
    generator: Generator, data: Path, out: Path, options: AnswerOptions, precision: str
) -> None:
    """Write a line of JSON to `out` for each sample of each prompt in `data`.

    An interrupted call is continued with its seed, unless another is given, and with its date.
    """
    if str(out) == "-":
        raise GradgateError("--out must name a file, from which an interrupted command goes on.")
    files = find_held_out([data])
    with opened_answers(out) as answers:
        saved = answers.settings
        if generator.options.seed is None:
            seed = saved.get("seed", secrets.randbits(32))
            generator.options = replace(generator.options, seed=seed)
        day = generator.encoder.day = _day(saved)
        if not (questions := list(read_questions(generator, files, options))):
            raise GradgateError(f"{data} holds no prompt.")
        settings = _settings(generator, questions) | {"precision": precision, "day": str(day)}
        _check_same(answers, settings)
        total = len(questions) * generator.options.samples
        if len(answers.places) < total:
            if out.exists():
                raise GradgateError(f"{out} already exists; move it, or give another --out.")
            answers.begin(settings)
            _sample(generator, questions, answers, total)
        answers.finish()
    say(f"Wrote {plural(total, 'answer')} to {out}.")


def _sample(
    generator: Generator, questions: Sequence[Question], answers: Answers, total: int
) -> None:
    samples, tokens, cut = generator.options.samples, 0, 0
    done = {index * samples + sample for index, sample in answers.places}
    if done:
        say(f"Going on after {len(done):,} of {plural(total, 'answer')}.")
    _ = generator.model.engine  # so that loading does not count as sampling
    started = time.monotonic()

    def take(number: int, completion: Completion) -> None:
        nonlocal tokens, cut
        index, sample = divmod(number, samples)
        text, ids, logprobs, stopped = vars(completion).values()
        own = {"completion": text, "stopped": stopped, "ids": ids, "logprobs": logprobs}
        answers.add({"index": index, "sample": sample} | questions[index].row | own)
        tokens, cut = tokens + len(ids), cut + (not stopped)
        update(len(answers.places), f"{tokens / (time.monotonic() - started):,.0f} tokens/s")

    try:
        with bar(total, len(done)) as update:
            generator.complete_each([question.prompt for question in questions], take, done)
    except KeyboardInterrupt:
        if count := len(answers.places):
            note(f"{answers.partial} has {count:,} of {total:,} answers. The same command goes on.")
        raise
    if cut and not generator.options.tokens:
        note(f"The token limit cut off {plural(cut, 'answer')}; see --tokens.")


def _day(saved: dict[str, Any]) -> datetime:
    """The time for templates that write the date, which must not change between two calls."""
    try:
        return datetime.fromisoformat(saved["day"])
    except (KeyError, TypeError, ValueError):
        return datetime.now()


def _settings(generator: Generator, questions: Sequence[Question]) -> dict[str, Any]:
    """All that decides the answers, but for the rounding of a back end or a batch size."""
    source, rows, ids = generator.model.source, hashlib.sha256(), hashlib.sha256()
    for prompt, row in questions:
        rows.update(as_line(row))
        ids.update(as_line([prompt.is_chat, *prompt.ids]))
    model = as_line([source.config.as_dict(), source.base_digest, source.trained_digest()])
    digests = (digest.hexdigest() for digest in (hashlib.sha256(model), rows, ids))
    options = {name: getattr(generator.options, name) for name in _COMPARED}
    return json.loads(json.dumps(dict(zip(_DIGESTS, digests, strict=True)) | options))


def _check_same(answers: Answers, settings: dict[str, Any]) -> None:
    def shown(value: object) -> str:
        return "not given" if value is None else json.dumps(value)

    saved = answers.settings
    changed = [name for name, value in saved.items() if value != settings.get(name)]
    if "data" in changed:
        changed = [name for name in changed if name != "tokens of the prompts"]
    if changes := [
        _DIGESTS.get(x) or f"{flag_of(x)} was {shown(saved[x])} and is {shown(settings.get(x))}"
        for x in changed
    ]:
        raise GradgateError(
            f"{answers.partial} has {plural(len(answers.places), 'answer')} of another command: "
            f"{', and '.join(changes)}; undo that, give another --out, or delete that file."
        )
