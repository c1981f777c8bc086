import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import run_stallscope

from stallscope.harness.probe.export import write_probe
from stallscope.harness.probe.installation import PAYLOAD_DIRECTORY, build_probe_environment
from stallscope.scenarios.errors import InputError

HAS_SEGMENT = "import vllm, stallscope_probe.segment as s; print(s._segment is not None)"


def run_python(source, environment):
    command = [sys.executable, "-Bc", source]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert not result.stderr
    return result.stdout.split()


@pytest.mark.parametrize(
    "path", sorted(Path(PAYLOAD_DIRECTORY).rglob("*.py")), ids=lambda p: p.name
)
def test_the_payload_needs_only_the_standard_library_of_python_3_10(path):
    nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [
        node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level
    ]
    assert {name.split(".")[0] for name in modules} <= {
        *sys.stdlib_module_names,
        "stallscope_probe",
    }


def test_another_program_loads_almost_nothing():
    source = "import sys; print(*sys.modules)"
    added = {*run_python(source, build_probe_environment(os.environ))}
    added -= {*run_python(source, os.environ)}
    assert {name for name in added if "stallscope" in name} == {
        "stallscope_probe",
        "stallscope_probe.imports",
    }
    assert not added & {"ctypes", "json", "typing"}


def test_a_shadowed_sitecustomize_runs_once_behind_two_copies_of_the_probe(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('shadowed'); VALUE = 7")
    (tmp_path / "vllm.py").touch()
    paths = f"{write_probe(tmp_path / 'copy')}:{PAYLOAD_DIRECTORY}:{tmp_path}"
    environment = build_probe_environment(os.environ | {"PYTHONPATH": paths})
    source = f"import sitecustomize; print(sitecustomize.VALUE); {HAS_SEGMENT}"
    assert run_python(source, environment) == ["shadowed", "7", "True"]


def test_the_command_writes_a_probe_that_loads_by_itself(tmp_path):
    directory = tmp_path / "new directory" / "probe"
    for _ in range(2):
        result = run_stallscope("probe", directory)
        assert result.returncode == 0, result.stderr
    assert f"PYTHONPATH='{directory}'" in result.stdout
    (tmp_path / "vllm.py").touch()
    assert run_python(HAS_SEGMENT, {"PYTHONPATH": f"{directory}:{tmp_path}"}) == ["True"]


def test_a_users_sitecustomize_is_not_overwritten(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("VALUE = 7")
    with pytest.raises(InputError, match="is not the probe's"):
        write_probe(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["VALUE = 7"]


@pytest.mark.parametrize(("name", "message"), [("a:b", "separates"), ("file", "cannot write")])
def test_an_unusable_directory_is_refused(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        write_probe(tmp_path / name)
