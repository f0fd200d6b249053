"""An install outside the checkout: its three commands, its pages, and the demo's tour."""

import contextlib
import re
import signal
import site
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import requests

from tests.harness import needs, wait_for
from tests.harness.processes import Service, alive, clean_environment, free_port


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The bin folder of an environment with labctl's wheel. Its dependencies are this environment's."""
    folder, uv = tmp_path_factory.mktemp("installed"), needs.program("uv")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=needs.CHECKOUT, check=True, capture_output=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    install = [uv, "pip", "install", "--offline", "--no-deps", "--python", folder / "bin/python"]
    subprocess.run([*install, *folder.glob("*.whl")], check=True, capture_output=True)
    # A path in a .pth file is added without its own .pth files, so the checkout stays out.
    (next(folder.glob("lib/*/site-packages")) / "dependencies.pth").write_text(site.getsitepackages()[0])
    return folder / "bin"


def test_the_demos_tour_works_when_pasted_and_ctrl_c_stops_everything(installed, tmp_path):
    needs.linux()
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    environment = clean_environment(HOME=tmp_path, LABCTL_DATA_DIR=tmp_path / "real-lab")
    argv = [installed / "labctl-server", "up", "--demo", "--port", port]
    with contextlib.closing(Service("demo", argv, tmp_path, env=environment, cwd=tmp_path)) as demo:
        demo.start()
        wait_for(lambda: demo.check() and "Ctrl-C" in demo.log, "the demo", timeout=180)
        agents = psutil.Process(demo.pid).children()
        tour = re.search(r"^export .*?\n\n", demo.log, re.MULTILINE | re.DOTALL)[0]

        pasted = subprocess.run(
            ["bash", "-c", f"exec 2>&1\n{tour}"],
            env=environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=180,
        ).stdout

        for line in ("2 GPUs on atlas", "sample-maria", "Training on GPU-", "The next job has a clean GPU"):
            assert line in pasted
        assert "simulated" in pasted
        page = requests.get(url, timeout=60).text
        styles = re.findall(r'href="(/static/[^"]+\.css)"', page)
        assert styles
        assert all(requests.get(url + path, timeout=60).ok for path in styles)
        assert requests.get(f"{url}/api/v1/docs/", timeout=60).ok
        assert "Warning:" not in demo.log

        assert demo.stop(signal.SIGINT) == 0
        assert len(agents) == 3
        assert not any(alive(agent.pid) for agent in agents)
        assert not Path(re.search(r"/tmp/labctl-demo-\w+", tour)[0]).exists()
        assert not (tmp_path / "real-lab").exists()
