"""Fixtures for the whole suite."""

import os
import uuid
from pathlib import Path

import numpy as np
import pytest

from gradgate.gpu.runtimes import open_runtime
from gradgate.gpu.sources import Variant
from gradgate.oracle.spec.errors import BackendUnavailableError


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def vectors():
    """The folder of results that other implementations computed, one case a subfolder."""
    name = os.environ.get("GRADGATE_VECTORS")
    if not name:
        pytest.skip("GRADGATE_VECTORS does not name a folder of reference vectors")
    if not Path(name).is_dir():
        pytest.fail(f"GRADGATE_VECTORS is {name}, which is not a folder", pytrace=False)
    return Path(name)


@pytest.fixture(scope="session")
def data_folder(vectors):
    """Public data sets as they were published."""
    if not (folder := vectors.parent / "data").is_dir():
        pytest.skip("no folder named data stands beside GRADGATE_VECTORS")
    return folder


@pytest.fixture(scope="session")
def emulator():
    return open_runtime("emulated")


@pytest.fixture(scope="session", params=["emulated", "cuda"])
def runtime(request):
    """Each back end that runs the kernels. Without a GPU, the second is skipped."""
    if request.param == "emulated":
        return request.getfixturevalue("emulator")
    try:
        return open_runtime("cuda")
    except BackendUnavailableError:
        pytest.skip("needs a GPU")


@pytest.fixture
def plant(monkeypatch):
    """Edits a kernel's source in memory, and returns an emulator that compiles the edited text."""

    def edit(file, old, new):
        source = Variant.source
        assert source(Variant(file, ())).count(old) == 1
        monkeypatch.setattr(
            Variant,
            "source",
            lambda v: source(v).replace(old, new) if v.file == file else source(v),
        )
        return open_runtime("emulated")

    return edit


@pytest.fixture(scope="session", autouse=True)
def token_caches(tmp_path_factory):
    """Keeps the suite's tokens out of the user's cache, and leaves the compiled kernels there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADGATE_TOKEN_CACHE", str(folder := tmp_path_factory.mktemp("tokens")))
        yield folder


@pytest.fixture(autouse=True)
def token_cache(token_caches, monkeypatch):
    """Each test starts with an empty one."""
    monkeypatch.setenv("GRADGATE_TOKEN_CACHE", str(folder := token_caches / uuid.uuid4().hex))
    return folder
