"""The lab's policy, and projects with their limits."""

from argparse import Namespace

from labctl import options
from labctl.connect import client
from labctl.connect.client import Json, item
from labctl.parser import Group
from labctl.show import describe, output, tables

HEADINGS = ["Project", "Members", "Hosts", "Limits"]


def add_commands(group: Group) -> None:
    policy = group.add(
        "policy",
        "Show or set the lab's rules",
        _policy,
        "labctl admin policy",
        "labctl admin policy max_duration=3d horizon=30d",
    )
    policy.add_argument("pairs", nargs="*", metavar="KEY=VALUE")

    projects = group.nest("project", "Group people, and give each group limits")
    projects.add("list", "List the projects", _list, "labctl admin project list")
    add = projects.add(
        "add", "Add a project", _add, "labctl admin project add vision max_devices=8 --members maria,li"
    )
    change = projects.add(
        "set",
        "Change a project's members, hosts or limits",
        _set,
        "labctl admin project set vision --hosts atlas,borg",
        "labctl admin project set vision max_devices=       no such limit",
    )
    remove = projects.add("remove", "Remove a project", _remove, "labctl admin project remove vision")
    for parser in (add, change, remove):
        parser.add_argument("name", metavar="NAME")
    for parser in (add, change):
        parser.add_argument(
            "pairs", nargs="*", metavar="KEY=VALUE", help="limits, as in `labctl admin policy`"
        )
        parser.add_argument("--members", metavar="NAME,...", help="all of its members")
        parser.add_argument("--hosts", metavar="NAME,...", help='the hosts that it may use; "" for any')


def _policy(args: Namespace) -> int:
    api, changes = client.connect(), options.pairs(args.pairs)
    rules = api.patch("policy/", changes)["results"] if changes else api.all("policy/")
    shown = [rule for rule in rules if rule["key"] in changes] or rules
    rows = [[rule[key] for key in ("key", "value", "default", "help")] for rule in shown]
    return tables.result(args.json, rules, ["Rule", "Value", "Default", "Meaning"], rows, "")


def _row(project: Json) -> list[object]:
    members, hosts = ", ".join(project["members"]) or "none", ", ".join(project["hosts"]) or "any"
    return [project["name"], members, hosts, describe.settings(project["limits"]) or "none"]


def _fields(args: Namespace) -> Json:
    lists = {
        name: options.names([text])
        for name, text in options.given(members=args.members, hosts=args.hosts).items()
    }
    return {**lists, "limits": options.pairs(args.pairs)}


def _list(args: Namespace) -> int:
    projects = client.connect().all("projects/")
    return tables.result(args.json, projects, HEADINGS, [_row(each) for each in projects], "No projects.")


def _add(args: Namespace) -> int:
    project = client.connect().post("projects/", {"name": args.name, **_fields(args)})
    return tables.result(args.json, project, HEADINGS, [_row(project)], "")


def _set(args: Namespace) -> int:
    project = client.connect().patch(item("projects", args.name), _fields(args))
    return tables.result(args.json, project, HEADINGS, [_row(project)], "")


def _remove(args: Namespace) -> int:
    removed = client.connect().delete(item("projects", args.name))
    return output.result(args.json, removed, f"Removed project {args.name}.")
