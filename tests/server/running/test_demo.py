from types import SimpleNamespace

from reservations.models import Host, User
from reservations.server import demo


def test_on_macos_the_demo_lets_its_visitor_in_and_says_that_hosts_need_linux(
    db, monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(demo, "sys", SimpleNamespace(platform="darwin"))

    demo.start(tmp_path, children=None)

    said = capsys.readouterr().out
    assert "hosts need Linux" in said and "Paste this tour" not in said
    assert User.objects.get().check_password(said.split("with the password ")[1].split(",")[0])
    assert not Host.objects.exists()
