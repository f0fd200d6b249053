"""JSON lines for the agent's socket.

Importing `json` pulls in `re` and `enum`, which together cost `labctl run` more than its booking does.
These two functions call the C half of the same library directly.
"""

import _json


class _Defaults:
    """The settings that `json.loads` gives its scanner."""

    strict = True
    parse_int = int
    parse_float = parse_constant = float

    def __getattr__(self, hook: str) -> None:
        """Every hook is off, whichever ones this Python has: 3.15 added `array_hook`."""


def loads(line: bytes) -> object:
    try:
        return _json.make_scanner(_Defaults())(line.decode(), 0)[0]  # type: ignore[arg-type]
    except (StopIteration, SystemError) as error:  # How the scanner fails where `json` is not loaded.
        raise ValueError("not JSON") from error


def dumps(value: object) -> str:
    if isinstance(value, str):
        return _json.encode_basestring_ascii(value)
    if isinstance(value, dict):
        return "{" + ",".join(f"{dumps(key)}:{dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(dumps, value)) + "]"
    return "null" if value is None else repr(value).lower()
