from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from gradgate import GradgateError
from gradgate.formats.adapter import write_adapter
from gradgate.sources import read_description, read_source
from oracle.spec.parameters import parameter_count
from oracle.spec.tuning import Lora
from tests.gradgate_.models import QWEN3, SMOLLM2, edit_json, random_weights, write_model

NAME = "owner/model"
COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folders under `root`, into a cache of links that is laid out like the real one."""
    hub = SimpleNamespace(root=tmp_path / "hub", asked=[], fetched=[], error=None, refusal=None)
    cache = tmp_path / "cache"

    def model_info(name, timeout):
        hub.asked.append(name)
        if hub.error:
            raise hub.error
        files = [SimpleNamespace(rfilename=path.name) for path in (hub.root / name).iterdir()]
        return SimpleNamespace(siblings=files)

    def download(name, file, revision):
        if hub.refusal:
            raise hub.refusal
        hub.fetched.append((file, revision))
        repository = cache / f"models--{name.replace('/', '--')}"
        link = repository / "snapshots" / COMMIT / file
        for folder in (link.parent, repository / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(COMMIT)
        if not link.exists():
            link.symlink_to(hub.root / name / file)
        return str(link)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.chdir(tmp_path)
    write_model(hub.root / NAME, shards=2)
    return hub


def test_a_published_model_loads_by_name():
    source = read_source(SMOLLM2)
    assert (source.base, parameter_count(source.config)) == (SMOLLM2, 134_515_008)
    assert "<|im_start|>" in source.companions["tokenizer_config.json"]


def test_only_the_needed_files_are_fetched_and_all_from_one_commit(hub):
    needed = {path.name for path in (hub.root / NAME).iterdir()}
    for other in ("README.md", "pytorch_model.bin", "consolidated.safetensors"):
        (hub.root / NAME / other).touch()
    source = read_source(NAME)
    np.testing.assert_equal(dict(source.weights), random_weights(QWEN3))
    assert source.base == NAME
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
    "path", ["qwen3-4b", "./a/b", "/a/b", "a/b/c", "a/b/", "run/step-1.h5", ""]
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, path):
    with pytest.raises(GradgateError, match="does not exist; a model is"):
        read_source(path)
    assert hub.asked == []


def test_a_local_folder_comes_before_the_hub(hub, tmp_path):
    write_model(tmp_path / NAME)
    assert (read_source(NAME).base, hub.asked) == (str(tmp_path / NAME), [])
