"""`run --detach`. The child is the session; its parent stays only until the booking has been answered."""

import itertools
import os
import sys

from labctl.errors import Failure
from labctl.show import output


class Background:
    """The child's side."""

    def __init__(self, to_parent: int) -> None:
        self._to_parent = to_parent

    def leave_terminal(self, reservation: int) -> None:
        path, log = _create_log(reservation)
        output.warn(f"labctl: Reservation {reservation} goes on in the background, logging to {path}.")
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDONLY)
        for source, target in ((nothing, 0), (log, 1), (log, 2)):
            os.dup2(source, target)
            os.set_inheritable(target, True)  # dup2 does nothing where the two are the same.
        os.write(self._to_parent, b".")
        os.close(self._to_parent)


def fork() -> Background:
    """Returns in the child alone. The parent exits: with 0 once the child is booked, or as the child did."""
    if not os.access(".", os.W_OK | os.X_OK):
        raise Failure("You cannot write the log in this folder. Change to one of your own.")
    from_child, to_parent = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(from_child)
        return Background(to_parent)
    os.close(to_parent)
    if os.read(from_child, 1):
        sys.exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    sys.exit(status if status >= 0 else 128 - status)


def _create_log(reservation: int) -> tuple[str, int]:
    """Jobs inside one reservation share its ID, so later ones get a number too."""
    for number in itertools.count(1):
        path = f"labctl-{reservation}.log" if number == 1 else f"labctl-{reservation}-{number}.log"
        try:
            return path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        except FileExistsError:
            continue
        except OSError as error:
            problem = error.strerror
            break
    raise Failure(f"Cannot create {path} ({problem}), so the booking is cancelled.")
