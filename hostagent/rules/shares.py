"""Which devices a `labctl run` takes from a reservation that its user already holds. Pure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from labcore.protocol import DeviceInfo


@dataclass(frozen=True)
class CandidateDevice:
    info: DeviceInfo
    name: str
    reservation_uuid: str
    granted: bool
    free: bool  # No process is on it, and no other `run` has it.


@dataclass(frozen=True)
class Share:
    among: tuple[CandidateDevice, ...]
    count: int
    exclusive: bool = True

    def pick(self) -> list[CandidateDevice]:
        """Empty while it has to wait."""
        ready = [c for c in self.among if c.granted and (c.free or not self.exclusive)]
        for reservation in dict.fromkeys(candidate.reservation_uuid for candidate in ready):
            from_one = [candidate for candidate in ready if candidate.reservation_uuid == reservation]
            if len(from_one) >= self.count:
                return from_one[: self.count]
        return ready[: self.count] if len(ready) >= self.count else []


def _squeezed(model: str) -> str:
    return re.sub(r"[^a-z0-9]", "", model.lower())


def share(request: str, pool: Sequence[CandidateDevice], host: str) -> Share | None:
    """None if the request is not about these devices, or is malformed: then it is the server's to answer.

    A count above what the pool has is returned as it is, for the caller to refuse.
    """
    # The text is any local user's, so no expression here may take more than linear time.
    request = re.sub(r" ?([:,/]) ?", r"\1", " ".join(request.lower().split()))
    if not pool:
        return None
    if not request:
        return Share(tuple(pool), len(pool), exclusive=False)
    if "/" in request:
        names = set(request.split(","))
        named = tuple(c for c in pool if f"{host}/{c.name}".lower() in names)
        return Share(named, len(names)) if named else None
    match = re.fullmatch(r"(gpu|tpu)s?(?::([^:]{0,60}[a-z][^:]{0,60}))?(?::([0-9]{1,6}))?", request)
    if not match or match[1] != pool[0].info.kind or int(match[3] or 1) == 0:
        return None
    if match[1] == "tpu":  # Booked by whole host.
        fits_count = int(match[3] or len(pool)) == len(pool)
        fits_model = (match[2] or pool[0].info.model).partition("-")[0] == pool[0].info.model
        return Share(tuple(pool), len(pool)) if fits_count and fits_model else None
    # "a10" is no A100, so a model's digits must end where the request's do.
    pattern = r"[\W_]*".join(map(re.escape, _squeezed(match[2] or ""))) + ("(?![0-9])" if match[2] else "")
    fitting = tuple(c for c in pool if re.search(pattern, c.info.model.lower()))
    return Share(fitting, int(match[3] or 1)) if fitting else None
