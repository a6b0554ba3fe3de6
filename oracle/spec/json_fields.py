"""Typed access to JSON objects that other tools wrote, with errors that name key and file."""

import json
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from gradgate.oracle.spec.errors import GradgateError

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list of strings",
    tuple: "a list of numbers",
    dict: "an object",
}


@dataclass(frozen=True)
class Fields:
    """A JSON object. `origin` names it in messages. A null counts as an absent key."""

    values: dict[str, Any]
    origin: str

    @classmethod
    def parse(
        cls, text: str | bytes, origin: str, hook: Callable[[dict[str, Any]], Any] | None = None
    ) -> "Fields":
        """Parse JSON text. `hook` may replace each object as soon as it is parsed."""
        try:
            values = json.loads(text, object_hook=hook)
        except (ValueError, RecursionError) as error:
            raise GradgateError(f"{origin} is not valid JSON ({error}).") from None
        if not isinstance(values, dict):
            raise GradgateError(f"{origin} must hold a JSON object, not {reprlib.repr(values)}.")
        return cls(values, origin)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """The value, checked to be of `kind`.

        `float` takes integers too. `list` is a list of strings, and `tuple` a list of numbers.
        """
        value = self.values.get(key)
        if value is None:
            return default
        if not _is_a(value, kind):
            raise GradgateError(
                f"{key} in {self.origin} must be {_KINDS[kind]}, not {_shown(value)}."
            )
        return value

    def need(self, key: str, kind: type) -> Any:
        if (value := self.get(key, kind)) is None:
            raise GradgateError(f"{self.origin} lacks {key}.")
        return value

    def inner(self, key: str) -> "Fields":
        """The object under `key`, or an empty one."""
        return Fields(self.get(key, dict, {}), f"{key} in {self.origin}")

    def without(self, key: str) -> "Fields":
        return Fields({name: x for name, x in self.values.items() if name != key}, self.origin)

    def with_defaults(self, defaults: dict[str, Any]) -> "Fields":
        """The object with these values for the keys that it does not have, not even as null."""
        return Fields(defaults | self.values, self.origin)

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise GradgateError(
            f"{self.origin} sets {key} to {_shown(self.values.get(key))}, but {reason}."
        )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Prefix this file's name to the errors raised within, as by a config's validation."""
        try:
            yield
        except GradgateError as error:
            if self.origin in str(error):
                raise
            raise GradgateError(f"{self.origin}: {error}") from None


def _is_a(value: Any, kind: type) -> bool:
    if kind is float:
        return type(value) in (int, float) and abs(value) < 1e38
    if kind is list:
        return type(value) is list and all(type(item) is str for item in value)
    if kind is tuple:
        return type(value) is list and all(_is_a(item, float) for item in value)
    return type(value) is kind


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 80 else f"{text[:77]}..."
