"""`labctl doctor`. Its exit status is 1 if it finds something that would stop a job."""

from argparse import ArgumentParser, Namespace

from labctl.diagnose import checks
from labctl.diagnose.facts import gather
from labctl.parser import examples
from labctl.show import output


def configure(parser: ArgumentParser) -> None:
    examples(
        parser,
        "labctl doctor",
        "labctl mpirun -- labctl doctor      what each rank sees, on every host",
    )


def main(args: Namespace) -> int:
    findings = checks.run(gather())
    problems = sum(finding["level"] == "problem" for finding in findings)
    verdict = {0: "No problem found.", 1: "1 problem found."}.get(problems, f"{problems} problems found.")
    output.result(args.json, findings, *checks.lines(findings), "", verdict)
    return 1 if problems else 0
