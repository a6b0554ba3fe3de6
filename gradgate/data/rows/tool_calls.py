"""Normalising a row's tools and tool calls to OpenAI's form, without Arrow's padding.

In Arrow and Parquet, an object has every key that any row has in that place, in one order, with
nulls for those that it lacked. The nulls stay when such a table is written out as JSON.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from gradgate.formats.row import (
    Object,
    RowError,
    Struct,
    check_encodable,
    excerpt,
    folded,
    objects,
    parse,
    string,
)

_IN_A_CALL = ("id", "type", "function", "name", "description", "arguments", "parameters")
_USUAL_ORDER = ("type", "function", "name", "description", "parameters", "properties", "required")
_MAY_BE_NULL = ("default", "const")  # in a JSON Schema
_LITERALS = (*_MAY_BE_NULL, "enum", "examples")


def read_tools(value: object, wrap: bool) -> list[Object]:
    """A row's tools. With `wrap`, a bare function is put in {"type": "function", ...}."""
    return [_function(_unpadded(tool), wrap) for tool in objects(value or [], '"tools"')]


def read_calls(value: object, tools: Sequence[Object]) -> list[Object]:
    return [_call(call, tools) for call in objects(value, "the tool call")]


def _call(found: Object, tools: Sequence[Object]) -> Object:
    """Normalise one call. Templates expect its arguments as an object, not as a string of JSON."""
    call = _without_nulls(_function(found, wrap=True))
    function = _without_nulls(call["function"])
    name = string(function.get("name"), 'a tool call\'s "name"')
    given = function.get("arguments", function.get("parameters")) or {}
    arguments = parse(given, 'a tool call\'s "arguments"') if isinstance(given, str) else given
    if not isinstance(arguments, dict):
        raise RowError(f'a tool call\'s "arguments" is {excerpt(arguments)}, not an object')
    check_encodable(arguments, 'a tool call\'s "arguments"')
    if schema := _parameters(name, tools):
        arguments = _as_declared(arguments, schema)
    elif not isinstance(given, str):
        arguments = _as_declared(arguments, {})
    identity = {"id": function["id"]} if "id" in function else {}  # a bare call's
    return identity | call | _enveloped({"name": name, "arguments": arguments})


def _parameters(name: str, tools: Iterable[Object]) -> Object | None:
    """The JSON Schema of the tool's arguments, or None if the row does not list the tool."""
    for tool in tools:
        if (
            isinstance(function := tool.get("function", tool), dict)
            and function.get("name") == name
        ):
            schema = _member(function, "parameters") or _member(function, "input_schema")
            is_schema = "properties" in schema or isinstance(schema.get("type"), str)
            return schema if is_schema else {"properties": schema}  # some list only the arguments
    return None


def _as_declared(value: Any, schema: Object) -> Any:
    """An argument without the nulls that its schema does not declare."""
    if isinstance(value, list):
        return [_as_declared(item, _member(schema, "items")) for item in value]
    if not isinstance(value, dict):
        return value
    declared = _member(schema, "properties")
    if schema and "properties" not in schema and not isinstance(value, Struct):
        return value  # the schema allows any key here, or describes them elsewhere
    if isinstance(value, Struct):
        value = _ordered(_restored(value, schema), declared)
    kept = (key for key, item in value.items() if item is not None or key in declared)
    return {key: _as_declared(value[key], _member(declared, key)) for key in kept}


def _restored(struct: Struct, schema: Object) -> Object:
    """The arguments with the nulls that the schema requires, and integers that Arrow widened."""
    declared, required = _member(schema, "properties"), schema.get("required")
    restored = dict.fromkeys(
        k for k in struct.nulls if isinstance(required, list) and k in required
    )
    for key, value in struct.items():
        is_whole = isinstance(value, float) and value.is_integer()
        wants_whole = _member(declared, key).get("type") == "integer"
        restored[key] = int(value) if is_whole and wants_whole else value
    return restored


def _unpadded(value: Any, has_names: bool = False) -> Any:
    """A tool or a part of one without its padding. With `has_names`, the keys name arguments."""
    if isinstance(value, list):
        return [_unpadded(item) for item in value]
    if not isinstance(value, dict):
        return value
    if has_names:
        return {key: _unpadded(item) for key, item in _without_nulls(value).items()}
    if isinstance(value, Struct):
        value = _ordered(value, _USUAL_ORDER)
    return {
        key: item if key in _LITERALS else _unpadded(item, key == "properties")
        for key, item in value.items()
        if item is not None or key in _MAY_BE_NULL
    }


def _ordered(found: Object, first: Iterable[str]) -> Object:
    return {key: found[key] for key in first if key in found} | found


def _member(found: Object, key: str) -> Object:
    return member if isinstance(member := found.get(key), dict) else {}


def _without_nulls(found: Object) -> Object:
    return {key: value for key, value in found.items() if value is not None}


def _function(found: Object, wrap: bool) -> Object:
    """Normalise the keys of a tool or a call. Those inside its parameters are left alone."""
    found = folded(found, _IN_A_CALL)
    if isinstance(found.get("function"), dict):
        return found | {"function": folded(found["function"], _IN_A_CALL)}
    return _enveloped(found) if wrap else found


def _enveloped(function: Object) -> Object:
    return {"type": "function", "function": function}
