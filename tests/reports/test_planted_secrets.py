"""Real runs with secrets planted in the environment, the arguments, the output and the URL."""

import base64
import os
import re
import socket
import subprocess
import sys
import zipfile

import pytest
from support.cli import read_report, run_stallscope
from support.scripted_server import start_scripted_server

from stallscope.reports.redaction.host_redaction import is_common_word

VARIABLES = {
    "HF_TOKEN": "planted-one-7Qx",
    "VLLM_API_KEY": "planted-two-7Qx",
    "DATABASE_URL": "postgres://me:planted-three-7Qx@db/x",
}
LEAKING_PROGRAM = """
import os, socket, sys, threading
def wait(prompt="planted-local-7Qx"):
    print("marker", *sys.argv[1:], sys.argv[2], socket.gethostname() + ":8000", os.environ["HOME"])
    print(*(os.environ[name] for name in ("HF_TOKEN", "VLLM_API_KEY", "DATABASE_URL")))
    print("Authorization: Bearer planted-four-7Qx; prompt: 'planted-prompt-7Qx'", flush=True)
    threading.current_thread().name = os.environ["HF_TOKEN"]
    threading.Event().wait()
"""


@pytest.fixture
def home(tmp_path):
    (tmp_path / "plantedperson").mkdir()
    return tmp_path / "plantedperson"


def build_variables(home):
    return VARIABLES | {"HOME": str(home), "NOT_ON_THE_LIST": "planted-five-7Qx"}


def read_all_output(run, home):
    """With the bundle's members unpacked, and every file's name."""
    assert run_stallscope("bundle", run, env=build_variables(home)).returncode == 0
    files = [path for path in run.rglob("*") if path.is_file() and path.suffix != ".zip"]
    parts = [f"{path.relative_to(run)}\n{path.read_text()}" for path in files]
    with zipfile.ZipFile(run / "bundle.zip") as archive:
        parts += [f"{name}\n{archive.read(name).decode()}" for name in archive.namelist()]
    text = "\n".join(parts)
    assert re.findall(r".{0,40}planted.{0,20}", text, re.I) == []
    host = socket.gethostname()
    assert (f"{host}:8000" if is_common_word(host) else host) not in text
    return text


def test_a_watched_command(tmp_path, home):
    (home / "leaky.py").write_text(LEAKING_PROGRAM + "wait()")
    command = [sys.executable, home / "leaky.py", "--api-key", "planted-six-7Qx", "--tokens", 4096]
    command += ["--url", "https://me:planted-seven-7Qx@planted-box.example/v1"]
    run = tmp_path / "run"
    process = run_stallscope(
        "watch", "--out", run, "--stall-after", 1, "--", *command, env=build_variables(home)
    )
    assert process.returncode == 1
    text = read_all_output(run, home)
    assert "marker --api-key [removed] --tokens 4096 --url https://[host]/v1 [removed]" in text
    assert "wait (~/leaky.py:" in text


def test_a_server_that_repeats_its_password(tmp_path, home):
    login = base64.b64encode(b"me:planted-eight-7Qx").decode()

    def fail_request(handler):
        message = (
            f"marker planted-eight-7Qx {handler.headers['Authorization']} {VARIABLES['HF_TOKEN']}"
        )
        handler.answer(500, {"error": {"message": message}})

    with start_scripted_server(fail_request) as server:
        url = server.url.replace("//", "//me:planted-eight-7Qx@")
        options = ["--tokens", 64, "--modes", "single", "--out", tmp_path / "run"]
        assert (
            run_stallscope("run", "--url", url, *options, env=build_variables(home)).returncode == 1
        )
    text = read_all_output(tmp_path / "run", home)
    assert "marker [removed] Basic [removed] [removed]" in text
    assert login not in text


def test_our_engine_with_a_back_end_that_raises_a_secret(tmp_path, home):
    (home / "mine.py").write_text(
        "import os\ndef attend(*arguments, **options):\n"
        "    raise ValueError('marker ' + os.environ['HF_TOKEN'])\n"
    )
    (home / "s.yaml").write_text("model: tiny\ntokens: 64\nmodes: single\nbackend: mine:attend\n")
    variables = build_variables(home) | {"PYTHONPATH": str(home)}
    run = tmp_path / "run"
    run_stallscope("run", home / "s.yaml", "--device", "cpu", "--out", run, env=variables)
    assert "marker [removed]" in read_report(run)["cases"][0]["summary"]
    assert "stallscope run ~/s.yaml" in read_all_output(run, home)


def test_a_hung_test_with_a_secret_for_a_parameter(tmp_path, home):
    (home / "test_mine.py").write_text(
        LEAKING_PROGRAM + "import pytest\n"
        "@pytest.mark.parametrize('key', [os.environ['HF_TOKEN']])\n"
        "def test_it(key):\n    wait()\n"
    )
    run = tmp_path / "run"
    command = [sys.executable, "-m", "pytest", "--stallscope", "--stallscope-out", run]
    variables = os.environ | build_variables(home)
    subprocess.run(command, cwd=home, env=variables, capture_output=True, timeout=120)
    (case,) = read_report(run)["cases"]
    assert case["verdict"] == "hang"
    assert f"{case['id']}" in read_all_output(run, home)
    assert "Replayed 1 timelines" in run_stallscope("report", run).stdout
