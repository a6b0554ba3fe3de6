"""A large tensor is read in pieces, by several threads."""

import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from gradgate.formats.safetensors_file import read_header
from gradgate.oracle.spec.errors import GradgateError


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr("gradgate.formats.safetensors_file._PIECE", 8)

    def store(array):
        save_file({"x": array}, tmp_path / "x.safetensors")
        return read_header(tmp_path / "x.safetensors")[0]["x"]

    return store


def test_the_pieces_make_the_tensor(stored):
    array = np.arange(35, dtype=np.float16).reshape(5, 7)
    assert np.array_equal(stored(array).floats(), array)


def test_a_flaw_in_the_last_piece_is_found(stored):
    tensor = stored(np.append(np.ones(34), np.nan))
    with pytest.raises(GradgateError, match="NaN or infinity"):
        tensor.floats()
    os.truncate(tensor.path, tensor.path.stat().st_size - 1)
    with pytest.raises(GradgateError, match="cut short"):
        tensor.floats()
