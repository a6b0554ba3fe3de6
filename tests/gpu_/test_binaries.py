"""The cache of compiled kernels, through the emulator."""

import pytest

from gradgate.gpu.runtimes import open_runtime
from gradgate.gpu.sources import Edit, Variant

SMALL = Variant("scale", (("FAST", 0),))


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "gradgate" / "emulator"


def test_a_damaged_kernel_is_built_again(cache):
    open_runtime("emulated").load([SMALL])
    (library,) = cache.iterdir()
    whole = library.read_bytes()
    library.write_bytes(b"")
    open_runtime("emulated").load([SMALL])
    assert [file.read_bytes() for file in cache.iterdir()] == [whole]


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.parent.touch()
    runtime = open_runtime("emulated")
    runtime.load([SMALL])
    assert runtime._modules[SMALL].launch_scale


def test_a_planted_bug_is_not_kept(cache):
    runtime = open_runtime("emulated")
    runtime.edit = Edit("kernels/scale.cu", "gain : 1", "gain : 2")
    runtime.load([SMALL])
    assert not cache.exists()
