"""The manual's commands and links work."""

import re
import shlex
import subprocess
import sys

import pytest
import typer.main
from support.cli import ROOT

from stallscope.harness.cli import build_app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_target_exists(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_command_and_option_shown_exists():
    commands = typer.main.get_command(build_app()).commands
    # A line of prose may also start with the product's name.
    code = r"(?ms)^```.*?^```|^    [^\n]*|`[^`\n]+`"
    text = "\n".join(each for page in PAGES for each in re.findall(code, page.read_text()))
    shown = re.findall(r"(?m)(?:^\s*(?:\$ )?|`)stallscope ([a-z]+)([^`\n#|]*)", text)
    assert len(shown) > 30
    for name, rest in shown:
        known = {flag for parameter in commands[name].params for flag in parameter.opts}
        own_arguments = re.sub(r'"[^"]*"', "", rest).partition(" -- ")[0]
        assert set(re.findall(r"--[a-z-]+", own_arguments)) <= known, shlex.join([name, rest])


def test_the_python_example_runs(tmp_path):
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text())
    completed = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True)
    assert re.search(rb" kernel_spin .*layer 5.* 4097\n$", completed.stdout), completed
