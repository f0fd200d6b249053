import os
import re

import pytest
from django.core.exceptions import ImproperlyConfigured

from reservations.config import environment
from tests.harness.needs import CHECKOUT


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"LABCTL_MAIL_DOMAIN": "set.test"})

    def load(text):
        (tmp_path / "labctl.env").write_bytes(text.encode())
        environment.load_file(tmp_path / "labctl.env")
        return {name: value for name, value in os.environ.items() if name.startswith("LABCTL_")}

    return load


@pytest.mark.parametrize(
    "text",
    [
        "LABCTL_SECRET_KEY=a$b#c",
        "\ufeff# A comment\r\n\r\nLABCTL_SECRET_KEY=a$b#c\r\n",
        "export LABCTL_SECRET_KEY = 'a$b#c'  # A comment\n",
        'LABCTL_SECRET_KEY=old\nLABCTL_SECRET_KEY="a$b#c"\nLABCTL_MAIL_DOMAIN=file.test\n',
    ],
)
def test_the_file_is_read_as_people_write_it(load, text):
    assert load(text) == {"LABCTL_MAIL_DOMAIN": "set.test", "LABCTL_SECRET_KEY": "a$b#c"}


@pytest.mark.parametrize(
    ("text", "said"),
    [("LABCTL_DATABSE_URL=x", "Did you mean LABCTL_DATABASE_URL"), ("LABCTL_TIME_ZONE: UTC", "NAME=VALUE")],
)
def test_a_wrong_line_is_refused(load, text, said):
    with pytest.raises(ImproperlyConfigured, match=said):
        load(text)


def test_every_setting_is_known_to_the_file_and_documented():
    read = set(re.findall(r'"(LABCTL_\w+)"', (CHECKOUT / "reservations/settings.py").read_text()))
    assert read == set(environment.NAMES)
    assert read <= set(re.findall(r"LABCTL_\w+", (CHECKOUT / "docs/settings.md").read_text()))
