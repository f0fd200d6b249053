"""Evaluates Python beside a lab's database, a JSON line at a time, so that Django loads only once."""

import ast
import json
import sys
import traceback

import django


def evaluate(source, names):
    """Run the statements, and give the value of the last if it is an expression."""
    tree = ast.parse(source)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<console>", "exec"), names)
    return last and eval(compile(ast.Expression(last), "<console>", "eval"), names)


def main():
    django.setup()
    from django.db import connection
    from django.utils import timezone

    names = {}
    evaluate(
        "from reservations.models import *; from reservations.services.core.actors import CONSOLE", names
    )
    for line in sys.stdin:
        try:
            answer = {"value": evaluate(json.loads(line), names | {"now": timezone.now()})}
        except Exception:
            answer = {"error": traceback.format_exc()}
        connection.close()
        print(json.dumps(answer, default=str), flush=True)


if __name__ == "__main__":
    main()
