"""Reads a saved case of either kind."""

from pathlib import Path

from gradgate.formats.native.audit_case import AUDIT_CASE, read_audit_case
from gradgate.formats.native.checkpoint import CHECKPOINT
from gradgate.formats.native.trial import read_trial
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.audit.saved import SavedCase
from gradgate.parity.fuzz.trial import Trial


def read_case(path: Path) -> Trial | SavedCase:
    if CHECKPOINT.is_named_in(path):
        raise GradgateError(f"{path} is a checkpoint; give it as --model, not to --replay.")
    return read_audit_case(path) if AUDIT_CASE.is_named_in(path) else read_trial(path)
