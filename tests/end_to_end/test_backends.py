import os
from threading import Event

import pytest
from support.cli import ROOT

from stallscope.harness import InputError, run
from stallscope.harness.runner.cancellation import Cancellation
from stallscope.harness.runner.listener import RunListener
from stallscope.harness.runner.options import Overrides, RunOptions
from stallscope.harness.runner.run import execute_run
from stallscope.harness.targets.base import TargetConfig
from stallscope.harness.targets.engine.target import EngineTarget
from stallscope.harness.watchdog.collectors.core_dump_setup import find_cuda_gdb


@pytest.fixture(scope="module")
def cpu_target():
    """Shared, so that torch is imported once. Back ends are found in its working directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        target = EngineTarget("cpu")
    with target:
        yield target


@pytest.fixture
def run_backend(cpu_target, tmp_path, monkeypatch):
    def run_backend(
        backend,
        tokens="4K",
        modes="single",
        device="cpu",
        model="tiny",
        stall_after=None,
        layers=None,
    ):
        monkeypatch.chdir(ROOT if backend.startswith("examples") else ROOT / "tests")
        overrides = Overrides(model, tokens, modes, layers, backend=backend)
        options = RunOptions((), overrides, TargetConfig(device), stall_after, tmp_path / "run")
        cpu_target.replace_worker({})
        target = cpu_target if device == "cpu" else None
        return execute_run(options, RunListener(), Cancellation(Event()), target).report.cases

    return run_backend


@pytest.mark.parametrize("backend", ["sdpa", "flex", "examples.plain_attention:attention"])
def test_correct_back_end_passes_in_every_mode(run_backend, backend):
    cases = run_backend(backend, "2100", "single,chunked,incremental,decode")
    assert [case.verdict for case in cases] == ["pass"] * 4
    assert cases[1].check.compared_with == "single"


def test_sdpa_handles_a_bidirectional_window(run_backend):
    assert run_backend("sdpa", "1300", model="embeddinggemma-2")[0].verdict == "pass"


def test_missing_feature_is_skipped_with_its_reason(run_backend):
    (case,) = run_backend("sdpa", "100", model="gpt-oss-20b")
    assert (case.verdict, "sinks" in case.summary) == ("skipped", True)


def test_wrong_output_is_a_mismatch(run_backend):
    (case,) = run_backend("support.faulty_backends:drop_last_row", "300")
    assert (case.verdict, case.location.query_rows) == ("mismatch", (299, 299))


def test_wrong_return_value_is_named(run_backend):
    (case,) = run_backend("support.faulty_backends:return_none", "300")
    assert (case.verdict, "returned NoneType" in case.summary) == ("crash", True)


def test_fatal_signal_is_located_by_its_own_stacks(run_backend):
    faulted, killed = run_backend("support.faulty_backends:crash_worker", "2049,4097", layers=1)
    assert faulted.summary == "The worker was killed by SIGSEGV."
    assert faulted.location.source.startswith("_read_unmapped (")
    assert "in crash_worker" in faulted.evidence.traceback
    assert (killed.verdict, killed.location.source, killed.evidence.traceback) == (
        "crash",
        None,
        "",
    )


def test_exit_is_a_crash_at_its_line(run_backend):
    (case,) = run_backend("support.faulty_backends:call_exit", "300")
    assert (case.verdict, case.summary) == ("crash", "SystemExit: no such tile")
    assert "faulty_backends.py" in case.location.summary


@pytest.mark.parametrize(
    ("function", "cause", "by_timeout"),
    [("spin_on_host", "kernel_spin", True), ("block_forever", "host_deadlock", False)],
)
def test_launch_without_beacons_hangs_by_evidence_or_by_timeout(
    run_backend, function, cause, by_timeout
):
    options = {"layers": 1, "stall_after": 5 if by_timeout else None}
    short, long = run_backend(f"support.faulty_backends:{function}", "2K,2049", **options)
    assert (short.verdict, long.verdict, long.cause) == ("pass", "hang", cause)
    assert (long.location.layer, long.location.query_rows) == (0, (0, 2048))
    assert long.by_timeout == by_timeout


def test_slow_fallback_passes(run_backend):
    (case,) = run_backend("support.faulty_backends:compute_slowly", "2049", layers=1)
    assert (case.verdict, case.attention_kernels) == (
        "pass",
        ["support.faulty_backends:compute_slowly"],
    )


def test_reading_unused_slots_is_a_mismatch(run_backend):
    full_page, padded = run_backend("support.faulty_backends:multiply_padding_by_zero", "96,97")
    assert (full_page.verdict, padded.verdict) == ("pass", "mismatch")
    assert (padded.check.last_accurate_row, padded.check.is_abrupt) == (95, True)


@pytest.mark.parametrize("function", ["compile_again", "wait_for_build_lock"])
def test_compile_at_a_new_length_is_not_a_hang(run_backend, function):
    (case,) = run_backend(f"support.faulty_backends:{function}", "2049", layers=1)
    assert case.verdict == "pass"


def test_back_end_beacons_locate_the_tile(run_backend):
    (case,) = run_backend("support.faulty_backends:stall_with_beacons")
    assert case.location.summary == (
        "layer 0, kernel their_kernel, query rows 10 to 19, KV tile 2 (keys 128 to 191)"
    )
    assert case.evidence.tiles.cells == "#!"


def test_back_end_that_cannot_be_imported_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="backend: absent:attend: ModuleNotFoundError"):
        run(backend="absent:attend", device="cpu", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_script_that_exits_on_import_is_bad_input(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text("raise SystemExit('needs a GPU')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="backend: script:attend: SystemExit: needs a GPU"):
        run(backend="script:attend", device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["sdpa", "flex", "examples.beacon_attention:attention"])
def test_correct_back_end_passes_on_a_gpu(run_backend, backend):
    cases = run_backend(backend, "4K+1", "single,incremental", "cuda", "llama-3.1-8b")
    assert [case.summary for case in cases if case.verdict != "pass"] == []


@pytest.mark.gpu
@pytest.mark.parametrize("function", ["spin_on_gpu", "spin_on_gpu_and_synchronize"])
def test_gpu_spin_with_no_beacons_is_named(run_backend, function):
    """Needs an unshared GPU; otherwise the spin is not visible, and the timeout applies."""
    (case,) = run_backend(
        f"support.faulty_backends:{function}", device="cuda", model="llama-3.1-8b"
    )
    print(function, case.detect_seconds, case.release_seconds, case.location)
    assert case.label == "hang (kernel_spin)"
    if find_cuda_gdb():
        assert case.location.kernel == "never_ready", case.evidence.missing
