"""The errors that are the user's to mend, not bugs."""


class GradgateError(Exception):
    """Bad input or a missing resource. The message is one sentence that names the cause."""


class BackendUnavailableError(GradgateError):
    """A back end cannot start on this machine."""
