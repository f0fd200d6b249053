"""Finds known messages in a log of any size, a block at a time.

It compares only ASCII letters and digits. So wrapping, line ends, punctuation and the encoding do not matter,
and nothing has to be decoded.
"""

import bisect
import re
import string
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources

OVERLAP_BYTES = 16 * 1024  # More than the longest message, with its colours and prefixes.
EXCERPT_BYTES = 110  # On each side of the start of a match.

_KEPT = (string.ascii_letters + string.digits).encode()
_DROPPED = bytes(byte for byte in range(256) if byte not in _KEPT)
_LOWER = bytes(range(256)).lower()
_COLOURS = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\([A-Z0-9])")
# What launchers put before each line, and so into the middle of a wrapped message.
_PREFIXES = re.compile(
    rb"""\n(?:[ \t]{0,8}(?:
        \[[\w,.:/ =-]{1,60}\](?:<std(?:out|err)>)?:?      # Open MPI, MPICH, torchrun, Horovod
      | \d{1,6}:[ ]                                       # srun --label
      | \(\w{1,60}[ ]pid=[^)\n]{1,60}\)                   # Ray, vLLM
      | \d{4}-\d\d-\d\d[T ][\d:.,]{8,18}(?:Z|[+-][\d:]{4,5})?  # docker logs --timestamps
    ))+""",
    re.VERBOSE,
)
# pdsh and Compose put a host's name there. Only its repetition tells it from a word of the message.
_LABELLED = re.compile(rb"\n([a-z0-9][\w.-]{0,60}+(?::| ++\|) )[^\n]*+(?:\n\1[^\n]*+)+")


@dataclass(frozen=True)
class Message:
    """A row of messages.toml, which describes the fields."""

    id: str
    severity: str
    fragments: Sequence[str]
    example: str
    meaning: str
    fix: str
    checks: Sequence[str] = ()
    within: int = 200
    unless: str = ""


@dataclass
class Hit:
    message: Message
    line: int  # Of the first time.
    excerpt: str
    count: int = 0


def known_messages() -> list[Message]:
    table = tomllib.loads(resources.files(__package__).joinpath("messages.toml").read_text(encoding="utf-8"))
    return [Message(id=name, **fields) for name, fields in table.items()]


def scan(blocks: Iterable[bytes], messages: Sequence[Message]) -> list[Hit]:
    """Each message that occurs, once, in the order of first occurrence."""
    patterns = [
        (message, _pattern(text, message.within)) for message in messages for text in message.fragments
    ]
    counts = [0] * len(patterns)
    hits: dict[str, Hit] = {}
    overlap, lines_before = b"\n", 0  # The first line is given a line end before it, like every other.
    for block in blocks:
        window = overlap + block
        text = _clean(window)
        letters, seen = _squeeze(text), _squeeze(_clean(overlap))
        for index, (message, (anchor, pattern)) in enumerate(patterns):
            if anchor not in letters or not (first := pattern.search(letters)):
                continue
            counts[index] += len(pattern.findall(letters)) - len(pattern.findall(seen))
            if counts[index] > 0 and (message.id not in hits or hits[message.id].line > lines_before):
                line, excerpt = _locate(text, first.start())
                if message.id not in hits or lines_before + line < hits[message.id].line:
                    hits[message.id] = Hit(message, lines_before + line, excerpt)
        overlap = window[-OVERLAP_BYTES:]
        lines_before += window.count(b"\n") - overlap.count(b"\n")
    for (message, _), count in zip(patterns, counts, strict=True):
        if hit := hits.get(message.id):  # One line may hold several of its fragments.
            hit.count = max(hit.count, count)
    return sorted((hit for hit in hits.values() if hit.message.unless not in hits), key=lambda hit: hit.line)


def _pattern(fragment: str, within: int) -> tuple[bytes, re.Pattern[bytes]]:
    """The expression, and a part of it that is quicker to look for."""
    parts = [_squeeze(part.encode()) for part in fragment.split("...")]
    return max(parts, key=len), re.compile((b".{0,%d}?" % within).join(parts))


def _clean(raw: bytes) -> bytes:
    """Take out what is not the job's own text, and leave every line end."""
    text = _COLOURS.sub(b"", raw.replace(b"\0", b""))
    text = _LABELLED.sub(lambda run: run[0].replace(b"\n" + run[1], b"\n"), text)
    return _PREFIXES.sub(b"\n", text)


def _squeeze(text: bytes) -> bytes:
    return text.translate(_LOWER, _DROPPED)


def _locate(text: bytes, letters_before: int) -> tuple[int, str]:
    start = bisect.bisect_right(
        range(len(text)), letters_before, key=lambda end: len(_squeeze(text[: end + 1]))
    )
    before = re.split(rb"[\r\n]", text[max(0, start - EXCERPT_BYTES) : start])[-1]
    after = re.split(rb"[\r\n]", text[start : start + EXCERPT_BYTES])[0]
    return text.count(b"\n", 0, start), (before + after).decode(errors="replace").strip()
