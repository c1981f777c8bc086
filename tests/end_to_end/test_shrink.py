import shlex
import subprocess
import sys

import pytest
from support import llama_servers
from support.cli import read_report, run_stallscope

from stallscope.harness import InputError, run, shrink


def run_and_shrink(tmp_path, *scenarios, **options):
    result = run(*scenarios, device="cpu", shrink=True, out=tmp_path / "run", **options)
    return result.report.findings[0].minimal


def test_the_admission_boundary_is_found_with_its_limit_and_factors(tmp_path):
    output_directory = tmp_path / "run"
    run_stallscope("run", "swa-admission", "--device", "cpu", "--out", output_directory)
    result = run_stallscope("shrink", output_directory)
    assert result.returncode == 1
    assert "passes at 3,088 tokens and fails at 3,089" in result.stdout
    cases = read_report(output_directory)["cases"]
    minimal = cases[1]["minimal"]
    assert (len(cases), minimal["outcome"], minimal["tokens"]) == (2, "exact", 3089)
    assert "193 usable blocks" in minimal["sits_on"][0]
    factors = {factor["change"]: factor["avoids_failure"] for factor in minimal["factors"]}
    assert factors["mode incremental"]
    assert not factors["only the first layer (sliding)"]

    (rerun,) = run(
        output_directory / minimal["scenario"], device="cpu", out=tmp_path / "rerun"
    ).report.cases
    assert (rerun.tokens, rerun.cause) == (3089, "admission_stall")


def test_a_failure_that_spares_round_lengths_is_called_not_monotonic(tmp_path):
    minimal = run_and_shrink(tmp_path, "ragged-tile", tokens="1025")
    assert (minimal.tokens, minimal.monotonic) == (2, False)
    assert "128 passes" in minimal.summary


def test_an_intermittent_failure_gets_a_rate_and_no_boundary(tmp_path):
    minimal = run_and_shrink(tmp_path, "lost-signal", tokens="200")
    # One run in 800 sees no failure in its 30 attempts.
    assert minimal.outcome in ("flaky", "not_reproduced")
    assert minimal.passes_at is None
    assert (minimal.failure_rate or 0) < 0.6


def test_a_refusal_is_shrunk_by_admission_alone(tmp_path):
    minimal = run_and_shrink(tmp_path, "null-block")
    assert (minimal.passes_at, minimal.tokens) == (262_128, 262_129)


def test_an_exhausted_budget_leaves_a_bracket_and_says_so(tmp_path):
    output_directory = tmp_path / "run"
    run_stallscope(
        "run", "kernel-barrier", "--modes", "single", "--device", "cpu", "--out", output_directory
    )
    run_stallscope("shrink", output_directory, "--budget", "0.1")
    minimal = read_report(output_directory)["cases"][0]["minimal"]
    assert minimal["outcome"] != "exact"
    assert "budget" in minimal["summary"]


@pytest.mark.parametrize("arguments", [[], ["--case", "other"]])
def test_a_run_with_no_failure_has_nothing_to_shrink(tmp_path, arguments):
    run(tokens="10", modes="single", device="cpu", out=tmp_path)
    result = run_stallscope("shrink", tmp_path, *arguments)
    assert (result.returncode, "nothing to shrink" in result.stderr) == (2, True)


def test_a_back_end_that_only_the_run_directory_names_is_not_imported(tmp_path, monkeypatch):
    marker = tmp_path / "imported"
    (tmp_path / "raising_backend.py").write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "def attend(call):\n    raise IndexError('out of range')\n"
    )
    monkeypatch.chdir(tmp_path)
    backend = "raising_backend:attend"
    run(tokens=1, modes="single", backend=backend, device="cpu", out="run")
    marker.unlink()
    with pytest.raises(InputError, match=f"--backend {backend}"):
        shrink("run")
    assert not marker.exists()
    assert shrink("run", backend=backend).report.findings[0].minimal.outcome == "exact"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": "--enforce-eager"}, "needs --serve"),
        ({"vary": "'--open", "serve": "server"}, "closing quotation"),
        ({"budget": 0}, "--budget"),
        ({"stall_after": "soon"}, "--stall-after"),
    ],
)
def test_a_bad_option_is_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        shrink(tmp_path, **options)


@pytest.mark.skipif(not llama_servers.PROGRAM, reason="needs llama-server")
def test_a_trace_shrinks_on_a_real_server_and_is_rerun_with_other_flags(tmp_path):
    """llama.cpp fails an embedding that is within its context but longer than one batch."""
    model = llama_servers.write_model(tmp_path / "model.gguf")
    flags = shlex.split("--embeddings --pooling mean -c 512 -b 256 -ub 64")
    command, url = llama_servers.build_command(model, *flags)
    scenario = tmp_path / "embeddings.yaml"
    scenario.write_text("requests: [{tokens: 9, count: 2}, {tokens: 200}, {tokens: 30}]")
    options = {"url": url, "serve": shlex.join(command)}
    run(scenario, api="embeddings", out=tmp_path / "run", **options)
    (case,) = shrink(tmp_path / "run", vary="-ub 256", **options).report.findings
    assert (case.minimal.outcome, case.minimal.requests) == ("exact", [{"tokens": 65}])
    assert [(factor.change, factor.avoids_failure) for factor in case.minimal.factors] == [
        ("flags -ub 256", True)
    ]
    script = tmp_path / "run/cases" / case.id / "reproduce.py"
    for batch_tokens, is_failure in (("64", True), ("256", False)):
        with llama_servers.start_server(model, *flags, "-ub", batch_tokens) as server:
            process = subprocess.run([sys.executable, "-IS", script, server.url])
        assert bool(process.returncode) == is_failure
