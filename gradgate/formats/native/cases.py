"""Reads a saved case of either kind."""

from pathlib import Path

from gradgate.formats.native.audit_case import AUDIT_CASE, read_audit_case
from gradgate.formats.native.trial import read_trial
from gradgate.parity.audit.saved import SavedCase
from gradgate.parity.fuzz.trial import Trial


def read_case(path: Path) -> Trial | SavedCase:
    return read_audit_case(path) if AUDIT_CASE.is_named_in(path) else read_trial(path)
