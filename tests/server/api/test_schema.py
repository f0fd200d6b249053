"""The OpenAPI document is valid, and schemathesis finds no 5xx and no answer that departs from it."""

import os
import re
from pathlib import Path

import pytest
import schemathesis
from django.core import signals
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.db import close_old_connections, transaction
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from reservations.api.framework.endpoints import CONTRACTS
from tests.server.api.callers import Caller, vouched
from tests.server.world import make_host

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "6"))
CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
# Random text is refused at the door. These stand in for it in some fields, so that the rest gets further.
PLAUSIBLE = {
    "request": ["gpu", "gpu:4", "tpu", "atlas/gpu1"],
    "target": ["atlas", "atlas/gpu0"],
    "name": ["atlas", "maria", "vision"],
    "id": [1, 2],
    "start": ["", "14:00", "2199-12-31 23:59"],
    "for": ["", "1s", "3650d"],
    **{
        key: [""]
        for key in ("end", "hours", "host", "user", "project", "signal", "from", "to", "repeat_until")
    },
}


@pytest.fixture
def schema(maria, ada, settings):
    make_host("kepler", kind="tpu")
    settings.API_RATE = 0
    ada.post("projects/", {"name": "vision", "members": ["maria"]}, 201)
    maria.book("gpu:3")
    vouched("tom").book("gpu:2", wait=True)
    application = get_wsgi_application()
    # As Django's own test client does: the test's transaction must outlive each request.
    for signal in (signals.request_started, signals.request_finished):
        signal.disconnect(close_old_connections)
    yield schemathesis.openapi.from_wsgi("/api/v1/schema/", application)
    for signal in (signals.request_started, signals.request_finished):
        signal.connect(close_old_connections)


def test_the_document_is_valid_and_made_with_no_warning(tmp_path):
    call_command("spectacular", "--validate", "--fail-on-warn", "--file", tmp_path / "schema.yml")


def test_the_manual_names_every_route(db):
    manual = (Path(__file__).parents[3] / "docs/api.md").read_text()
    for path in Caller().get("schema/")["paths"]:
        assert re.sub(r"\{(\w+)\}", lambda name: name[1].upper(), path.removeprefix("/api/v1/")) in manual


def test_no_input_causes_a_server_error(schema, ada):
    operations = [result.ok() for result in schema.get_all_operations()]
    # Every handler, so that a schema that came out empty or short cannot pass.
    assert len(operations) == len(CONTRACTS) > 0
    for operation in operations:
        fuzz(operation, ada.headers)


def fuzz(operation, headers):
    cases = st.one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode)

    @settings(max_examples=EXAMPLES, phases=[Phase.generate])
    @given(cases, st.randoms(use_true_random=False))
    def attempt(case, chance):
        for part in (case.path_parameters, case.query, case.body):
            for key in sorted(PLAUSIBLE.keys() & part.keys()) if hasattr(part, "keys") else ():
                if chance.random() < 0.9:
                    part[key] = chance.choice(PLAUSIBLE[key])
        with transaction.atomic():
            response = case.call(
                headers={**headers, "Host": "localhost", "Labctl-Time-Zone": "Europe/Berlin"}
            )
            transaction.set_rollback(True)
        case.validate_response(response, checks=CHECKS)

    attempt()
