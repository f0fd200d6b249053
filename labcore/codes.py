"""The codes that are stored, sent and compared. Their values are part of the API and the agent protocol."""

from enum import StrEnum


class Origin(StrEnum):
    """The command that made a reservation. A session's kind is RUN or SHELL."""

    RESERVE = "reserve"
    RUN = "run"
    SHELL = "shell"


class EndReason(StrEnum):
    EXPIRED = "expired"
    RELEASED = "released"
    CANCELLED = "cancelled"
    FINISHED = "finished"
    CRASHED = "crashed"
    IDLE = "idle"
    NO_SHOW = "no_show"
    RECLAIMED = "reclaimed"
    UNAVAILABLE = "unavailable"


NEVER_STARTED = frozenset({EndReason.CANCELLED, EndReason.UNAVAILABLE})

# Each follows "It" or "Reservation 17".
ENDINGS: dict[str, str] = {
    EndReason.EXPIRED: "expired",
    EndReason.RELEASED: "was released",
    EndReason.CANCELLED: "was cancelled",
    EndReason.FINISHED: "ended when its command finished",
    EndReason.CRASHED: "ended when its command crashed",
    EndReason.IDLE: "was released as idle",
    EndReason.NO_SHOW: "was released as never used",
    EndReason.RECLAIMED: "was reclaimed by an admin",
    EndReason.UNAVAILABLE: "ended for lack of a device",
}


class OrderAction(StrEnum):
    RECLAIM = "clear"
    CLEANUP = "cleanup"
    LIFT = "lift"
    RESET = "reset"


class OrderState(StrEnum):
    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"
    EXPIRED = "expired"


class EventKind(StrEnum):
    SESSION_ENDED = "session_ended"
    PROCESSES_ENDED = "processes_ended"
    ORDER_STEP = "order_step"
    MENDED = "mended"
    WOULD_DO = "would_do"


class IncidentKind(StrEnum):
    LOCK_LEFTOVER = "lock_leftover"
    LOCK_OVERDUE = "lock_overdue"
    LOCK_DELETED = "lock_deleted"
    LOCK_FORKED = "lock_forked"
    LOCK_IDLE = "lock_idle"
    UNBOOKED_USE = "unbooked_use"
    STUCK_DEVICE = "stuck_device"
    FAILED_DEVICE = "failed_device"
    SILENT_HOST = "silent_host"
    STALE_SCHEDULE = "stale_schedule"
    AGENT_TROUBLE = "agent_trouble"


ORPHANED_LOCKS = frozenset(
    {
        IncidentKind.LOCK_LEFTOVER,
        IncidentKind.LOCK_OVERDUE,
        IncidentKind.LOCK_DELETED,
        IncidentKind.LOCK_FORKED,
        IncidentKind.LOCK_IDLE,
    }
)
