"""Lets people type back the times that labctl prints, which leave out the seconds."""

from datetime import timedelta

from reservations.models import Allocation, Reservation
from reservations.scheduling.placement.demand import Demand
from reservations.scheduling.windows import Window
from reservations.services.placement.planner import Planner

MINUTE = timedelta(minutes=1)


def after_printed_end(
    planner: Planner, reservation: Reservation, demand: Demand, window: Window, *, to_the_minute: bool
) -> Window:
    """A start of 18:05 follows a reservation shown as "until 18:05" that really ends at 18:05:37.

    It follows the user's own however it was sent, or their work would be ended for the sake of seconds. It
    follows another's if it was typed `to_the_minute`, and nothing fits otherwise.
    """
    start = window.start
    if start <= planner.now or start != start.replace(second=0, microsecond=0):
        return window
    ending = Allocation.objects.live().filter(end__gt=start, end__lt=min(start + MINUTE, window.end))
    if not to_the_minute:
        ending = ending.continuing(reservation)
    hosts = demand.host_ids
    ends = [
        (user == reservation.user_id, end)
        for end, user, host in ending.values_list("end", "reservation__user", "device__host")
        if host in hosts
    ]
    if not ends:
        return window
    own, start = max(ends)
    shortest = min(window.length, planner.policy.min_duration or timedelta())
    later = Window(start, max(window.end, start + shortest))
    helps = own or (not planner.place(demand, window) and planner.place(demand, later))
    return later if helps else window
