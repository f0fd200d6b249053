"""`labctl env`. It asks only this host's agent, so it works with the server down."""

import os
import shlex
from argparse import ArgumentParser, Namespace
from typing import Any

from labctl import options
from labctl.connect import agent
from labctl.errors import Refused
from labctl.launch import environment, session
from labctl.parser import examples
from labctl.show import output

VISIBLE = "CUDA_VISIBLE_DEVICES"


def configure(parser: ArgumentParser) -> None:
    options.add(parser, ["--integer-ids"])
    parser.add_argument("--docker", action="store_true", help="print flags for `docker run` instead")
    examples(
        parser,
        'eval "$(labctl env)"',
        'eval "$(labctl env --integer-ids)"',
        "docker run --rm $(labctl env --docker) IMAGE",
    )


def main(args: Namespace) -> int:
    state = agent.state()
    if args.docker:
        flags = _docker_flags(state)
        return output.result(args.json, flags, " ".join(flags))
    variables: dict[str, str | None] = {**dict.fromkeys(state["unset"]), **state["env"]}
    if not state["held"]:
        output.warn(f"labctl: {_nothing_held(state)}")
        if VISIBLE not in variables and _names_devices_here(state):
            variables[VISIBLE] = None
    for_hook = dict(variables)
    if args.integer_ids:
        variables.update(session.integer_ids(state["env"], state["devices"]))
        for_hook[VISIBLE] = None  # The hook would put the UUIDs back.
    if args.json:
        output.emit(variables)
        return 0
    if session.HOOK_RECORD in os.environ:
        variables[session.HOOK_RECORD] = session.hook_record(for_hook)
    for name, value in variables.items():
        print(f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}")
    return 0


def _docker_flags(state: dict[str, Any]) -> list[str]:
    if not state["held"]:
        raise Refused(_nothing_held(state), code="nothing_held")
    gpus = [device["key"] for device in state["held"] if device["kind"] == "gpu"]
    nodes = [node for device in state["held"] if device["kind"] == "tpu" for node in device["nodes"]]
    return environment.docker_flags(gpus, nodes)


def _nothing_held(state: dict[str, Any]) -> str:
    host = state["hello"]["host"] or "this host"
    for reservation in state["bookings"]:
        number, origin = reservation["id"], reservation["origin"]
        if not reservation["granted"]:
            return f"Reservation {number} is not open on {host} yet. See `labctl show {number}`."
        if origin != "reserve":
            return f"Reservation {number} belongs to a `labctl {origin}` that runs elsewhere."
    request = "tpu" if any(device["kind"] == "tpu" for device in state["devices"]) else "gpu:1"
    return f"You hold no devices on {host}. Book some with `labctl reserve {request}`."


def _names_devices_here(state: dict[str, Any]) -> bool:
    """Whether the shell still has the UUIDs of a reservation that is over."""
    return set(os.environ.get(VISIBLE, "").split(",")) <= {device["key"] for device in state["devices"]}
