"""When a run's steps are audited, and what follows from the findings."""

import math
import shlex
import time
from typing import TYPE_CHECKING

from gradgate.distributed.coordinator import Coordinator
from gradgate.formats.native.checks import note_audit
from gradgate.formats.native.metrics import Metrics, amend_metrics
from gradgate.oracle.spec.errors import GradgateError
from gradgate.terminal import plural, say
from gradgate.training.saving.saves import Saves

if TYPE_CHECKING:
    from gradgate.parity.audit.saved import SavedCase
    from gradgate.parity.audit.step import Findings

# By default the gap after an audit is so long that it has taken this share, and at least so long.
SHARE_OF_TIME, SHORTEST_GAP_S = 0.0075, 30


class AuditFailedError(Exception):
    """An op departed from its reference in that step. `Audits.conclude` words it for the user."""

    def __init__(self, step: int, case: "SavedCase") -> None:
        self.step, self.case = step, case


class Audits:
    """Audits a run's first step in every layer, and later ones in each layer in turn.

    The later ones are its last and every `every`-th, or by default as many as cost little. An
    `every` of 0 leaves only the first.
    """

    def __init__(self, model: Coordinator, saves: Saves, every: int | None, last: int) -> None:
        self._model, self._saves, self._every = model, saves, every
        self._first, self._last = saves.progress.step + 1, last
        self._pending: tuple[Metrics, int] | None = None  # with the place of their line
        self._next_at = self._began = 0.0
        self._passed: list[list[Findings]] = []  # each audit's, by rank
        saves.vouch_for(math.inf if every == 0 else saves.progress.step)

    def begin(self, step: int, is_suspect: bool) -> bool:
        """Have the next step audited if that is due, or in every layer if it is suspect.

        Returns whether it is.
        """
        is_thorough = step == self._first or (is_suspect and self._every != 0)
        is_time = self._every is None and time.monotonic() >= self._next_at
        if self._pending or not (is_thorough or is_time or self._is_scheduled(step)):
            return False
        if step == self._first:
            self._began = time.monotonic()
            say("Checking a sample of every op in every layer on the first batch.")
        self._model.audit_next_step(step, None if is_thorough else len(self._passed) - 1)
        return True

    def follow(self, metrics: Metrics, place: int) -> bool:
        """Note a step whose line is at this place in the file -> whether to wait for findings."""
        if "audit_error" in metrics:
            self._pending = metrics, place
        step = metrics["step"]
        return step in (self._first, self._last) or self._is_scheduled(step + 1)

    def settle(self, wait: bool) -> None:
        """Take in the pending audit's findings, and raise AuditFailedError if it has failed."""
        if not self._pending or not (wait or self._model.audit_is_done()):
            return
        (metrics, place), self._pending = self._pending, None
        found = self._model.audit_findings()
        if case := next((own.case for own in found if own.case), None):
            raise AuditFailedError(metrics["step"], case)
        cost = max(own.total_s for own in found) if self._passed else 0
        self._next_at = time.monotonic() + max(cost / SHARE_OF_TIME, SHORTEST_GAP_S)
        self._passed.append(found)
        if self._every != 0:
            self._saves.vouch_for(metrics["step"])
        if any(own.unjudged for own in found):
            note_audit(self._saves.folder.path, metrics["step"], failed=False)
        metrics["audit_error"] = float(f"{max(own.error for own in found):.3g}")
        amend_metrics(self._saves.folder.metrics_path, place, metrics)

    def summary(self) -> str:
        """What has been checked."""
        found = [own for audit in self._passed for own in audit]
        layers = {x for own in found for x in own.layers}
        ops = {op for own in found for op in own.ops}
        calls, error = sum(own.calls for own in found), max(own.error for own in found)
        first, *later = (max(own.total_s for own in audit) for audit in self._passed)
        took = f"The first took {first:.1f} s"
        if later:
            share = sum(later) / (time.monotonic() - self._began)
            took += f", and the others at most {share:.1%} of the time"
        if unjudged := sum(own.unjudged for own in found):
            took = f"{plural(unjudged, 'result')} could not be judged. {took}"
        return (
            f"{plural(len(self._passed), 'step')} matched the oracle: {calls:,} sampled calls of "
            f"{len(ops)} ops in {plural(len(layers), 'layer')}, with errors up to {error:.1e}. "
            f"{took}."
        )

    def conclude(self, failure: AuditFailedError) -> GradgateError:
        """The error that ends the run. No checkpoint that may be wrong keeps its name."""
        from gradgate.formats.native.audit_case import write_audit_case

        step, case = failure.step, failure.case
        saves, path = self._saves, self._saves.folder.path / f"audit-{step:06}.h5"
        saves.withdraw_unaudited()
        try:
            note_audit(saves.folder.path, step, failed=True)
            write_audit_case(path, case)
            again = f"To run that call again: gradgate parity --replay {shlex.quote(str(path))}"
        except GradgateError as error:
            again = str(error)
        if not saves.latest:
            kept = "The run has no audited checkpoint."
        elif saves.progress.step < self._first:
            kept = f"--resume goes on from {saves.latest} again, which may have the fault too."
        else:
            kept = f"The last audited checkpoint is {saves.latest}, from which --resume goes on."
        return GradgateError(f"The audit of step {step} failed. {case.summary} {kept} {again}")

    def _is_scheduled(self, step: int) -> bool:
        if self._every == 0 or step > self._last:
            return False
        return step == self._last or (self._every is not None and step % self._every == 0)
