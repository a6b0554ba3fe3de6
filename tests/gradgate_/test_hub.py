import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

import gradgate
from gradgate import GradgateError
from gradgate.formats.huggingface.adapter import write_adapter
from gradgate.models import read_description, read_source
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.parameters import parameter_count
from tests.gradgate_.exports import random_adapter, random_state
from tests.gradgate_.fla_folders import write_fla
from tests.gradgate_.models import QWEN3, RWKV7, SMOLLM2, edit_json, random_weights, write_model
from tests.gradgate_.runs import outcome
from tests.gradgate_.torch_files import write_pth

NAME, PTHS = "owner/model", "owner/rwkv"
COMMIT, LATER = "c" * 40, "d" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folders under `root`, into a cache of links that is laid out like the real one.

    `refs` are the branches' commits. Any commit but COMMIT is in a folder of its own name.
    """
    hub = SimpleNamespace(root=tmp_path / "hub", asked=[], fetched=[], error=None, refusal=None)
    hub.refs, cache = {"main": COMMIT}, tmp_path / "cache"

    def resolve(name, revision):
        commit = hub.refs.get(revision or "main", revision)
        if not (folder := hub.root / (name if commit == COMMIT else commit)).exists():
            raise RevisionNotFoundError("", response=Mock())
        return commit, folder

    def model_info(name, revision, timeout):
        hub.asked.append(name)
        if hub.error:
            raise hub.error
        folder = resolve(name, revision)[1]
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*.*")]
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in files])

    def download(name, file, revision):
        if hub.refusal:
            raise hub.refusal
        hub.fetched.append((file, revision))
        commit, served = resolve(name, revision)
        repository = cache / f"models--{name.replace('/', '--')}"
        link = repository / "snapshots" / commit / file
        for folder in (link.parent, repository / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        if revision != commit:
            (repository / "refs" / (revision or "main")).write_text(commit)
        if not link.exists():
            link.symlink_to(served / file)
        return str(link)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.chdir(tmp_path)
    write_model(hub.root / NAME, shards=2)
    write_model(hub.root / LATER, weights={n: 2 * w for n, w in random_weights(QWEN3).items()})
    return hub


@pytest.fixture
def pths(hub):
    """A repository with one `.pth`, which the later commit changes."""
    (folder := hub.root / PTHS).mkdir()
    write_pth(folder / "g1-0.1b.pth", weights := random_weights(RWKV7))
    write_pth(hub.root / LATER / "g1-0.1b.pth", {name: 2 * w for name, w in weights.items()})
    return folder


def test_a_published_model_loads_by_name():
    source = read_source(SMOLLM2)
    assert parameter_count(source.config) == 134_515_008
    assert re.fullmatch(f"{SMOLLM2}@[0-9a-f]{{40}}", source.base)
    assert read_description(source.base).model_files == source.model_files
    assert "<|im_start|>" in source.model_files["tokenizer_config.json"]


def test_only_the_needed_files_are_fetched_and_all_from_one_commit(hub):
    needed = {path.name for path in (hub.root / NAME).iterdir()}
    for other in ("README.md", "pytorch_model.bin", "consolidated.safetensors"):
        (hub.root / NAME / other).touch()
    source = read_source(NAME)
    np.testing.assert_equal(dict(source.weights), random_weights(QWEN3))
    assert source.base == f"{NAME}@{COMMIT}"
    assert {file for file, _ in hub.fetched} == needed
    assert {revision for _, revision in hub.fetched[1:]} == {COMMIT}


def test_no_weights_are_fetched_for_a_description_or_a_refused_model(hub):
    assert read_description(NAME).tokenizer
    edit_json(hub.root / NAME / "config.json", num_experts=8)
    with pytest.raises(GradgateError, match=f"{NAME}/config.json sets num_experts"):
        read_source(NAME)
    assert not [file for file, _ in hub.fetched if "safetensors" in file]


def test_an_adapter_and_its_base_load_by_name(hub):
    config = replace(QWEN3, lora=Lora(rank=2))
    write_adapter(hub.root / "owner/lora", config, random_weights(config), NAME)
    assert read_source(NAME, adapter="owner/lora").config == config
    assert read_source("owner/lora").config == config


def test_without_the_network_an_earlier_download_serves(hub):
    online = read_source(NAME)
    hub.error = hub.refusal = ConnectionError()
    assert replace(read_source(NAME), weights=None) == replace(online, weights=None)


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("flags", [(), ("--lora-rank", 2)])
def test_a_run_keeps_its_commit_when_the_branch_moves(hub, train, cli, flags, offline):
    flags = "--model", NAME, "--save-every", 1, *flags
    assert train(*flags).status == 0
    unbroken = outcome()
    Path("run/step-000002.h5").unlink()
    hub.refs["main"] = LATER
    assert read_source(NAME).base == f"{NAME}@{LATER}"
    if offline:
        hub.error = hub.refusal = ConnectionError()
    assert train(*flags, "--resume").status == 0
    assert outcome() == unbroken
    if "--lora-rank" in flags:
        assert read_source("run").base == read_source("run/adapter").base == f"{NAME}@{COMMIT}"
        settings = json.loads(Path("run/adapter/adapter_config.json").read_text())
        assert (settings["base_model_name_or_path"], settings["revision"]) == (NAME, COMMIT)


def test_a_run_from_an_adapter_on_the_hub_keeps_its_bases_commit(hub, train):
    config = replace(QWEN3, lora=Lora(rank=2))
    write_adapter(hub.root / "owner/lora", config, random_weights(config), NAME)
    assert train("--model", "owner/lora", "--save-every", 1).status == 0
    unbroken = outcome()
    Path("run/step-000002.h5").unlink()
    hub.refs["main"] = LATER
    assert train("--resume").status == 0
    assert outcome() == unbroken


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub, cli, verse, qwen3):
    hub.refs["v2"] = LATER

    def evaluate(*model):
        return cli("eval", "--data", verse, "--limit", 1, "--backend", "cpu", "--model", *model)

    later = evaluate(hub.root / LATER).out
    assert evaluate(NAME, "--revision", "v2").out == evaluate(f"{NAME}@{LATER}").out == later
    assert evaluate(NAME).out != later
    assert gradgate.load(NAME, revision="v2", backend="cpu").weights()["model.norm.weight"] == (
        pytest.approx(2 * random_weights(QWEN3)["model.norm.weight"])
    )
    assert "has no branch, tag or commit v3" in evaluate(NAME, "--revision", "v3").err
    assert "--revision is for a model on the Hub" in evaluate(qwen3, "--revision", "v2").err


@pytest.mark.parametrize(
    ("stage", "error", "cause"),
    [
        (
            "error",
            ConnectionError("No route. More\ntext"),
            r"not exist here, .* \(No route\); check",
        ),
        ("error", RepositoryNotFoundError("", response=Mock()), "not exist here or on the Hugging"),
        ("refusal", GatedRepoError("", response=Mock()), "is gated; ask for access at"),
        ("refusal", TimeoutError(), rf"Cannot download config.json of {NAME} \(TimeoutError\)"),
    ],
)
def test_a_failure_is_one_sentence(hub, stage, error, cause):
    setattr(hub, stage, error)
    with pytest.raises(GradgateError, match=cause):
        read_source(NAME)


@pytest.mark.parametrize(
    "path",
    ["qwen3-4b", "./a/b", "/a/b", "a/b/c", "a/b/", "run/step-1.h5", "a/b.pth", "a/b/../c.pth", ""],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, path):
    with pytest.raises(GradgateError, match="does not exist; a model is"):
        read_source(path)
    assert hub.asked == []


def test_a_local_folder_comes_before_the_hub(hub, tmp_path):
    write_model(tmp_path / NAME)
    assert (read_source(NAME).base, hub.asked) == (str(tmp_path / NAME), [])


def test_a_revision_that_cannot_be_had_is_named(hub):
    read_source(NAME)
    adapter = random_adapter(Path("adapter"), QWEN3, f"{NAME}@v9")
    with pytest.raises(GradgateError, match=r"or commit v9\. Or give its base as the model and"):
        read_source(adapter)
    assert read_source(NAME, adapter=adapter).config.lora

    hub.error = ConnectionError("offline")
    with pytest.raises(GradgateError, match=f"^{NAME}@v9 does not exist here"):
        read_source(NAME, revision="v9")


def test_flas_rwkv7_is_planned_without_its_weights_and_its_code_is_never_fetched(hub, cli):
    write_fla(hub.root / "owner/fla")
    assert "RWKV-7" in cli("plan", "--model", "owner/fla", "--card", "4090").out
    assert {file for file, _ in hub.fetched} == {"config.json"}
    assert read_source("owner/fla").config == RWKV7
    assert {file for file, _ in hub.fetched} == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("name", [PTHS, f"{PTHS}/g1-0.1b.pth"])
def test_a_pth_loads_by_name_and_then_without_the_network(hub, pths, name):
    online = read_source(name)
    np.testing.assert_equal(dict(online.weights), random_weights(RWKV7))
    assert (online.base, hub.fetched) == (f"{name}@{COMMIT}", [("g1-0.1b.pth", None)])
    hub.error = hub.refusal = ConnectionError()
    assert read_source(name).base == read_source(online.base).base == online.base
    with pytest.raises(GradgateError, match="does not exist here, and the Hugging Face Hub failed"):
        read_source(name, revision="v2")


@pytest.mark.parametrize("offline", [False, True])
def test_a_run_keeps_its_pths_commit_when_the_branch_moves(hub, pths, train, offline):
    flags = "--model", (name := f"{PTHS}/g1-0.1b.pth"), "--save-every", 1, "--lora-rank", 2
    assert train(*flags).status == 0
    unbroken = outcome()
    Path("run/step-000002.h5").unlink()
    hub.refs |= {"main": LATER, "v1": COMMIT}
    assert read_source(name).base == f"{name}@{LATER}"
    assert read_source(name, revision="v1").base == f"{name}@{COMMIT}"
    if offline:
        hub.error = hub.refusal = ConnectionError()
    assert train(*flags, "--resume").status == 0
    assert outcome() == unbroken
    assert read_source("run").base == read_source("run/adapter").base == f"{name}@{COMMIT}"


def test_of_several_pths_one_must_be_named(hub, pths):
    (pths / "states").mkdir()
    random_state(pths / "states/chat.pth", RWKV7)
    listed = f"; give {PTHS}/FILE with one of g1-0.1b.pth, states/chat.pth"
    with pytest.raises(GradgateError, match=f"holds several .pth files{listed}"):
        read_source(PTHS)
    with pytest.raises(GradgateError, match=f"has no g2.pth{listed}"):
        read_source(f"{PTHS}/g2.pth")
    assert hub.fetched == []
    source = read_source(f"{PTHS}/g1-0.1b.pth", adapter=f"{PTHS}/states/chat.pth")
    assert source.config.has_state
