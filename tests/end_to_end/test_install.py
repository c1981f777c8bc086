"""The package works outside the checkout. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support.cli import ROOT, read_report


def run_git(directory, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run(["git", *identity, *arguments], cwd=directory, check=True, capture_output=True)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_an_installed_copy_runs_the_main_job(tmp_path, source):
    copy, site = tmp_path / "source", tmp_path / "site"
    for name in ("harness", "kernels", "reports", "scenarios"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-build-isolation"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, copy], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
            run_git(copy, *command)
        requirement = f"git+file://{copy}"
    subprocess.run([*pip, "install", *offline, "--target", site, requirement], check=True)
    shutil.rmtree(copy)

    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", site / "bin" / "stallscope", "run", "kernel-barrier"]
    completed = subprocess.run(
        [*command, "--device", "cpu", "--out", "run"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
    )
    assert completed.returncode == 1
    hang = read_report(tmp_path / "run")["cases"][1]
    assert hang["cause"] == "kernel_spin"
    frames = hang["evidence"]["stacks"][0]["threads"][0]["frames"]
    assert any("site/stallscope/kernels" in frame for frame in frames)
