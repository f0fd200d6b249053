"""Moves reservations that have not started off devices that have failed or are closed for maintenance."""

from datetime import timedelta

from django.db.models import Q

from labcore.refusals import Refusal
from reservations.models import Allocation, Device, Reservation
from reservations.scheduling.placement.board import MOVE_MARGIN
from reservations.scheduling.windows import Window
from reservations.services.core import audit
from reservations.services.core.actors import SYSTEM
from reservations.services.placement import allowances, continuation, endings, messages, queue
from reservations.services.placement.planner import Planner
from reservations.services.placement.snapshots import RETIRED

State = Reservation.State
LATE = timedelta(minutes=1)
FAILED = (
    Q(device__retired=True)
    | Q(device__host__retired=True)
    | Q(device__fault__gt="")
    | Q(device__quarantine__gt="")
    | Q(device__unmanaged__gt="")
)


def avoid_failures(planner: Planner) -> None:
    hit = Allocation.objects.filter(FAILED, live=True).values("reservation")
    for reservation in queue.open_reservations().filter(
        pk__in=hit, state__in=[State.WAITING, State.SCHEDULED]
    ):
        why = _failures(planner, reservation)
        due = messages.window_of(reservation).start <= planner.now
        if not why or _continues_work(reservation) or (due and _may_have_begun(planner, reservation)):
            continue
        if reroute(planner, reservation, why):
            continue
        if due:
            _miss_start(planner, reservation, why)
        elif not reservation.history.filter(action="reservation.at_risk", text=why).exists():
            audit.record("reservation.at_risk", SYSTEM, reservation, why, now=planner.now)
            text = f"{reservation} may not be able to start. {why} Nothing else is free at that time."
            messages.tell(planner, reservation, "changed", text)


def reroute(planner: Planner, reservation: Reservation, why: str) -> bool:
    """Other devices at the same time, on its own host if that has any; for a wait, else a later slot."""
    parts, hosts = planner.parts_of(reservation), planner.hosts_of(reservation)
    if not all(
        board.online or all(device.trouble == RETIRED for device in board.devices) for board, _ in parts
    ):
        return False
    try:
        demand = planner.demand(reservation, near=hosts)
        if not reservation.exempt:
            demand = allowances.on_project_hosts(demand, reservation.project)
    except Refusal:
        return False
    devices = planner.device_ids_of(reservation)
    demand = planner.online(demand).each_need(prefer=devices)
    demand = demand.only(unit for unit in demand.units if demand.size(unit) == len(devices))
    start, end = messages.window_of(reservation)
    if end <= planner.now:
        return False
    found = planner.place(demand, Window(max(start, planner.now), end), [reservation.pk])
    if found:
        # A continuation stays on its devices only while it can.
        reservation.tied = "/" in reservation.request
        planner.put(reservation, found, "tied")
    elif reservation.state == State.WAITING and (found := queue.find_slot(planner, reservation, demand)):
        planner.put(reservation, found)
    else:
        return False
    messages.record(planner, reservation, "rerouted", why=why)
    if found.host_ids != hosts or found.window.start > start + MOVE_MARGIN:
        text = f"{reservation} has moved. {why} It now has {messages.place(planner, reservation)}."
        messages.tell(planner, reservation, "changed", text)
    return True


def _failures(planner: Planner, reservation: Reservation) -> str:
    return " ".join(
        f"{board.name}/{device.label} is {device.trouble}."
        for board, part in planner.parts_of(reservation)
        for device in board.devices
        if device.id in part.device_ids and device.trouble
    )


def _may_be_working(device: Device) -> bool:
    return device.processes is None or any(not process.get("resident") for process in device.processes)


def _continues_work(reservation: Reservation) -> bool:
    """Moving it would end the job that it was booked to keep, and many faults pass."""
    allocations = reservation.allocations.select_related("device__host")
    if any(each.device.retired or each.device.host.retired for each in allocations):
        return False
    return any(_may_be_working(each.device) and continuation.carries_on(each) for each in allocations)


def _may_have_begun(planner: Planner, reservation: Reservation) -> bool:
    """An agent starts a booking by its own clock, and work that has begun is never taken away."""
    start = messages.window_of(reservation).start
    for allocation in reservation.allocations.select_related("device__host"):
        device, host = allocation.device, allocation.device.host
        unheard = not host.online or (planner.now > start + LATE and not (host.last_seen or start) > start)
        working = device.granted == str(reservation.uuid) and _may_be_working(device)
        if working or (unheard and not host.retired):
            return True
    return False


def _miss_start(planner: Planner, reservation: Reservation, why: str) -> None:
    if reservation.state == State.WAITING:
        planner.lift(reservation)
        messages.record(planner, reservation, "put_back", why=why)
        messages.tell(planner, reservation, "changed", f"{reservation} could not start, and waits on. {why}")
        return
    # A quarantine lifts by itself, and the host then grants the device.
    lasting = FAILED & ~Q(device__quarantine__gt="", device__fault="", device__retired=False)
    if reservation.allocations.filter(lasting).exists():
        endings.close(planner, reservation, Reservation.EndReason.UNAVAILABLE, why, SYSTEM)
        messages.tell(
            planner, reservation, "ended", f"{reservation} could not start. {why} Please book again."
        )
