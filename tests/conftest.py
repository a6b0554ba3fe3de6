"""Fixtures for the whole suite."""

import os
from pathlib import Path

import numpy as np
import pytest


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
