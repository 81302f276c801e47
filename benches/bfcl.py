"""The tools of the Berkeley Function Calling Leaderboard, whose schemas use Python's names for types."""

from typing import Any

TYPE_NAMES = {"dict": "object", "float": "number", "tuple": "array"}


def json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    converted = {**schema, "type": TYPE_NAMES.get(schema["type"], schema["type"])}
    if schema["type"] == "any":
        del converted["type"]
    if "items" in schema:
        converted["items"] = json_schema(schema["items"])
    if "properties" in schema:
        converted["properties"] = {name: json_schema(own) for name, own in schema["properties"].items()}
    return converted
