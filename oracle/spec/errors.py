"""The errors that are the user's to mend, not bugs."""


class GradgateError(Exception):
    """Bad input or a missing resource. The message is one sentence that names the cause."""


class BackendUnavailableError(GradgateError):
    """A back end cannot start on this machine."""


class OutOfMemoryError(GradgateError):
    """The device has no room for an allocation."""


def check_size(name: str, value: object, least: int) -> None:
    if type(value) is not int or not least <= value < 2**31:
        raise GradgateError(
            f"{name} must be a whole number from {least} to 2^31 - 1, not {value!r}."
        )


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
        raise GradgateError(f"{name} must be a finite number above 0, not {value!r}.")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise GradgateError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
