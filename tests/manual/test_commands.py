"""The manual's code runs as it is written, or says why it cannot run here."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import typer

from gradgate.formats.record import Record
from gradgate.formats.rwkv.pth_writer import write_pth
from scripts.command_reference import commands
from scripts.doc_tables import PAGES, ROOT
from tests.gradgate_.models import RWKV7, VERSE, random_weights
from tests.manual.pages import Block, blocks_of, commands_of, each_page, spans_of

OTHERS_FLAGS = ("--no-", "--wait", "--kernel-name", "--gpus-per-node", "--gpus-per-task")
TARGETS = set(re.findall(r"^([a-z][\w-]*):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run_by_ci(words):
    """CI installs the package, and makes some targets, by itself."""
    lines = re.findall(r"^[^#\n]*\bmake (.*)", (ROOT / ".ci/run").read_text(), re.MULTILINE)
    targets = TARGETS.intersection(" ".join(lines).split())
    return words[:2] == ["pip", "install"] or words in (["make", target] for target in targets)


def scripts_of(block):
    """What is run of it here: each piece's interpreter, code and exit status."""
    if block.language == "python" and not block.excused:
        return [(sys.executable, block.text, 0)]
    wanted = (x for x in block.commands if not (x.excused or run_by_ci(x.words)))
    return [("sh", command.text, command.status) for command in wanted]


def parse(name, *arguments):
    """As the command line does, but without running the command."""
    commands()[name].make_context(name, list(arguments))


class Reader:
    """Follows a page in a folder of the files that it takes for granted, with this checkout."""

    def __init__(self, home):
        self.folder, programs = home / "work", home / "bin"
        self.folder.mkdir()
        programs.mkdir()
        (self.folder / "book.txt").write_text(VERSE * 15)
        (self.folder / "examples").symlink_to(ROOT / "examples")
        (self.folder / "chats.jsonl").write_text('{"question": "2 + 2?", "answer": "4"}\n')
        (self.folder / "corpus").mkdir()
        (self.folder / "corpus/verse.txt").write_text(VERSE)
        weights = random_weights(replace(RWKV7, rwkv_blocks=4))
        shapes = {name: weight.shape for name, weight in weights.items()}
        write_pth(self.folder / "rwkv7.pth", shapes, np.dtype("float32"), weights.get, Record())
        # Like the installed command, it does not import from the current folder.
        script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m gradgate "$@"\n'
        (programs / "gradgate").write_text(script)
        (programs / "gradgate").chmod(0o755)
        path = f"{programs}{os.pathsep}{os.environ['PATH']}"
        self.environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}

    def follow(self, block):
        if block.file:
            (self.folder / block.file).write_text(block.text, "utf-8")
        for script in scripts_of(block):
            self._run(*script)

    def _run(self, interpreter, code, status):
        done = subprocess.run(
            [interpreter, "-c", code],
            cwd=self.folder,
            env=self.environment,
            input="",
            capture_output=True,
            text=True,
            timeout=600,
        )
        output = done.stdout + done.stderr
        assert (done.returncode, "Traceback" in output) == (status, False), f"{code}\n{output}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [x for x in PAGES if any(map(scripts_of, blocks_of(x)))], ids=lambda page: page.name
)
def test_a_reader_can_follow_it_from_top_to_bottom(page, tmp_path):
    reader = Reader(tmp_path)
    for block in blocks_of(page):
        reader.follow(block)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("sh", "false\ntrue\n"),
        ("sh", "true   # exits 1\n"),
        ("sh", "true   # needs a GPU\nfalse\n"),
        ("sh", "false   # needs patience\n"),
        ("sh", "true \\\n  && false\n"),
        ("python", "raise SystemExit(1)\n"),
    ],
)
def test_code_that_fails_without_a_reason_is_noticed(language, text, tmp_path):
    with pytest.raises(AssertionError):
        Reader(tmp_path).follow(Block(language, "", text))


@each_page
def test_every_block_is_code_a_file_or_output(page):
    for block in blocks_of(page):
        assert block.file or block.language in ("sh", "python", "text"), block.text
        if block.language == "python":
            compile(block.text, page.name, "exec")
        if block.language == "text":
            assert not re.search(r"^(\$ )?(gradgate|make|pip|python) ", block.text, re.MULTILINE)


@each_page
def test_the_command_line_takes_the_flags_also_of_what_is_not_run(page):
    for command in commands_of(page):
        if "gradgate" in (words := command.words):  # it may follow a launcher
            parse(*words[words.index("gradgate") + 1 :])


@pytest.mark.parametrize("flags", [["--step", "3"], ["--steps", "many"], ["--quantize", "fp4"]])
def test_a_wrong_flag_is_noticed(flags):
    with pytest.raises(typer.BadParameter.__base__):
        parse("train", *flags)


@each_page
def test_the_commands_and_flags_in_its_sentences_exist(page):
    flags = {
        name: {flag for p in command.params for flag in (*p.opts, *p.secondary_opts)}
        for name, command in commands().items()
    }
    for span in spans_of(page):
        first, *rest = span.removeprefix("gradgate ").split()
        if first in flags or span.startswith("gradgate "):
            assert {word for word in rest if word.startswith("--")} <= flags[first], span
        elif re.fullmatch(r"--[\w-]+", first) and first not in OTHERS_FLAGS:
            assert any(first in some for some in flags.values()), span


@each_page
def test_the_targets_and_extras_that_it_names_exist(page):
    for code in [*spans_of(page), *(command.text for command in commands_of(page))]:
        assert set(re.findall(r"^make ([\w-]+)", code)) <= TARGETS, code
        for extras in re.findall(r'"\.\[(.*?)\]"', code):
            assert set(extras.split(",")) <= set(PROJECT["optional-dependencies"]), code


def test_make_help_lists_every_target():
    shown = subprocess.run(["make", "help"], cwd=ROOT, capture_output=True, text=True, check=True)
    assert set(re.findall(r"^make ([\w-]+) +\w", shown.stdout, re.MULTILINE)) == TARGETS
