"""Says what stands in a booking's way."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime, tzinfo

from labcore.words import listing, time_text
from reservations.scheduling.placement.board import Board, Need
from reservations.scheduling.windows import Window

MOST_SENTENCES = 5


def devices_text(board: Board, device_ids: Collection[int]) -> str:
    """Such as "atlas/gpu2 and gpu3"."""
    if len(device_ids) == len(board.devices) > 2:
        return f"all of {board.name}"
    return f"{board.name}/{listing(board.labels(device_ids))}"


def explain(board: Board, need: Need, window: Window, zone: tzinfo, user_id: int) -> list[str]:
    """Who or what has the devices that would do, and which of them are free."""
    if not board.online and window.start <= board.now:
        return [f"{board.name} is offline."]

    def sentence(device_ids: Collection[int], state: str) -> str:
        subject = devices_text(board, device_ids)
        verb = "is" if len(device_ids) == 1 or subject.startswith("all ") else "are"
        return f"{subject.replace('all of', 'All of', 1)} {verb} {state.rstrip('.')}."

    states = defaultdict(set)
    for device_id, state in _states(board, need, window, zone, user_id):
        states[state].add(device_id)
    sentences = [sentence(device_ids, state) for state, device_ids in states.items()]
    if len(sentences) > MOST_SENTENCES:
        sentences[MOST_SENTENCES:] = [f"There is more on {board.name}."]
    if 0 < len(free := board.free(need, window)) < need.count:
        sentences.append(sentence({device.id for device in free}, "free"))
    return sentences


def _states(
    board: Board, need: Need, window: Window, zone: tzinfo, user_id: int
) -> Iterator[tuple[int, str]]:
    def span(start: datetime, end: datetime) -> str:
        since = f"from {time_text(start, zone, board.now)} " if start > max(window.start, board.now) else ""
        return f"{since}until {time_text(end, zone, board.now)}"

    devices = {device.id: device for device in board.devices if need.accepts(device)}
    for device in devices.values():
        if device.trouble:
            yield device.id, device.trouble
        elif board.in_unbooked_use(device, window, need.worker):
            names = listing(name or "an unknown user" for name in device.workers)
            yield device.id, f"in use by {names} without a reservation"
    for maintenance in board.maintenances:
        if window.overlaps(maintenance.start, maintenance.end):
            why = f" ({maintenance.reason})" if maintenance.reason else ""
            for device_id in (
                device_id for device_id in devices if maintenance.device_id in (None, device_id)
            ):
                yield device_id, f"under maintenance {span(maintenance.start, maintenance.end)}{why}"
    for part in sorted(board.parts, key=lambda part: part.start):
        if window.overlaps(part.start, part.end):
            whose = "yours" if part.user_id == user_id else f"{part.holder}'s"
            for device_id in part.device_ids & devices.keys():
                yield device_id, f"{whose} {span(part.start, part.end)}"
