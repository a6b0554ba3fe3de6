"""Fixtures for the gate's own tests."""

import pytest

from gradgate.parity.gate.cases import model


@pytest.fixture
def first_step_only(monkeypatch):
    """For tests that expect a model's case to fail: later steps could only add failures."""
    monkeypatch.setattr(model, "RATES", model.RATES[:1])
