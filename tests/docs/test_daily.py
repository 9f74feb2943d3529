"""The daily loop's page, run by a shell as it is typed, beside a real server."""

import os
import re
import shlex
import subprocess
from datetime import date, timedelta
from pathlib import Path

import httpx
import numpy as np

from rayrec.data.formats.synthetic import generate
from tests.docs.test_commands import CRITEO, at_home, users_files  # noqa: F401
from tests.helpers import ROOT, command, scores, write

ROWS = generate(CRITEO, 20, (9,)).drop_columns("label")
WITHOUT_RAY = f'rayrec() {{ {shlex.join(command())} "$@" --local; }}'


def shell(script):
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True, env=os.environ | {"NO_PROXY": "*"})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_night_promotes_a_model_which_is_swapped_in_and_rolled_back(at_home):  # noqa: F811
    nightly, serve, ask, roll_back = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/daily.md").read_text(), re.DOTALL)
    write(Path(".venv/bin/activate"), [WITHOUT_RAY])
    Path("production").rename("first")
    Path("production").symlink_to("first")
    for days in range(3):  # today too, should midnight pass
        Path(f"logs/{date.today() - timedelta(days)}").symlink_to("today")

    with subprocess.Popen(
        command(*shlex.split(serve.replace("8000", "0"))[1:]), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = re.search(r"http://[\d.]+:\d+", server.stdout.readline() or server.stderr.read())[0]

            def live_version():
                answer = httpx.post(f"{url}/predict", json={"rows": ROWS.to_pylist()}, trust_env=False)
                np.testing.assert_allclose(answer.json()["score"], scores("production", ROWS), atol=1e-6)
                assert answer.headers["rayrec-model-version"] in shell(ask.replace("http://127.0.0.1:8000", url))
                return answer.headers["rayrec-model-version"]

            first = live_version()
            shell(nightly)
            assert server.stderr.readline().startswith(f"Swapped {first} for ")
            promoted = live_version()
            assert shell(nightly) == ""  # the day is done
            shell(roll_back)
            assert server.stderr.readline().startswith(f"Swapped {promoted} for {first}")
            assert live_version() == first != promoted
        finally:
            server.terminate()
