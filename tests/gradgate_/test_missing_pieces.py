"""A machine that lacks CuPy, a driver or CUDA's libraries."""

import sys
from unittest.mock import MagicMock

import pytest

import gpu.runtimes

LIBRARIES = ("cupy", "cupy.cuda", "cuda", "cuda.bindings", "nvmath", "nvmath.bindings")
USERS = ("cuda", "cublas", "box_map")


class DriverError(Exception):
    pass


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for all of the libraries, on an H200. What imports them does so afresh."""
    library = MagicMock()
    library.cuda = library.runtime = library
    library.CUDARuntimeError = DriverError
    library.getDeviceProperties.return_value = {
        "name": b"H200",
        "multiProcessorCount": 132,
        "sharedMemPerBlockOptin": 227 << 10,
        "major": 9,
        "minor": 0,
    }
    for name in LIBRARIES:
        monkeypatch.setitem(sys.modules, name, library)
    for name in USERS:  # set first, so that the stand-in's users are dropped afterwards
        monkeypatch.setitem(sys.modules, f"gpu.runtimes.{name}", None)
        monkeypatch.setattr(gpu.runtimes, name, None, raising=False)
        del sys.modules[f"gpu.runtimes.{name}"]
    return library


@pytest.mark.parametrize(
    ("missing", "remedy"),
    [
        ("CuPy", "install gradgate's extra cuda12 or cuda13"),
        ("driver", "check the driver with nvidia-smi"),
        ("NVRTC", "reinstall gradgate's extra cuda12 or cuda13"),
    ],
)
def test_the_cpu_trains_and_a_gpu_request_names_the_remedy(train, cuda, missing, remedy):
    if missing == "CuPy":
        sys.modules["cupy"] = None
    elif missing == "driver":
        cuda.Device.side_effect = DriverError("cudaErrorInsufficientDriver")
    else:
        cuda.nvrtc.getVersion.side_effect = OSError("libnvrtc.so: no such file")
    refused, fallen_back = train("--backend", "cuda"), train("--backend", "auto")
    assert (refused.status, fallen_back.status) == (2, 0)
    assert remedy in refused.err
    assert fallen_back.err == refused.err.replace("Error:", "Using the cpu back end.")
