"""The choice between the Hopper and portable kernels on each Triton version."""

import sys

import pytest
import torch
import triton

from stallscope.kernels.attention import gluon_support
from stallscope.kernels.attention.gluon_support import (
    INCONCLUSIVE_EXIT_CODE,
    is_verified_triton_version,
    run_self_test,
)
from stallscope.kernels.attention.self_test import check_hopper_kernels
from stallscope.kernels.interface import Backend


def create_command(code):
    return [sys.executable, "-I", "-S", "-c", code]


@pytest.mark.parametrize(
    ("version", "expected"),
    [("3.6.0", True), ("3.9.1+git12ab", True), ("3.8.0", False), ("3.60.0", False), ("4.0", False)],
)
def test_verified_versions(monkeypatch, version, expected):
    monkeypatch.setattr(triton, "__version__", version)
    assert is_verified_triton_version() is expected


def test_success_is_cached(tmp_path):
    result_path = tmp_path / "cache" / "result"
    assert run_self_test(create_command("pass"), result_path)
    assert run_self_test(create_command("raise SystemExit(1)"), result_path)


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        ("raise ArithmeticError('relative error of 0.5')", "relative error of 0.5"),
        ("import os; os.kill(os.getpid(), 9)", "exit code -9"),
    ],
    ids=["exception", "signal"],
)
def test_failure_is_cached_and_logged(tmp_path, caplog, code, expected_message):
    assert not run_self_test(create_command(code), tmp_path / "result")
    caplog.clear()
    assert not run_self_test(create_command("pass"), tmp_path / "result")
    assert expected_message in caplog.text


@pytest.mark.parametrize(
    ("code", "timeout_seconds"),
    [("import time; time.sleep(600)", 0.2), (f"raise SystemExit({INCONCLUSIVE_EXIT_CODE})", 60)],
    ids=["timeout", "GPU unavailable"],
)
def test_inconclusive_failure_is_not_cached(tmp_path, code, timeout_seconds):
    assert not run_self_test(create_command(code), tmp_path / "result", timeout_seconds)
    assert run_self_test(create_command("pass"), tmp_path / "result")


def test_unwritable_cache_does_not_change_result(tmp_path):
    (tmp_path / "file").touch()
    assert run_self_test(create_command("pass"), tmp_path / "file" / "result")


def test_self_test_rejects_wrong_output(monkeypatch):
    class ZeroBackend(Backend):
        def compute_attention(self, q, k_cache, v_cache, out, batch, spec):
            out.zero_()

    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    with pytest.raises(ArithmeticError, match="relative error"):
        check_hopper_kernels(ZeroBackend(), torch.device("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["hopper"], indirect=True)
@pytest.mark.parametrize(
    ("is_broken", "expected_kernel"),
    [(False, "hopper_paged_attention"), (True, "paged_attention")],
    ids=["passes", "compile error"],
)
def test_self_test_selects_kernel_on_unverified_version(
    implementation, monkeypatch, tmp_path, is_broken, expected_kernel
):
    monkeypatch.setattr(gluon_support, "VERIFIED_TRITON_RELEASES", ())
    monkeypatch.setattr(gluon_support, "_results_by_device", {})
    monkeypatch.setattr(gluon_support, "_get_result_path", lambda name: tmp_path / "result")
    backend = implementation.create_backend()
    problem = implementation.create_problem([(40, 40)])
    with monkeypatch.context() as patch:
        if is_broken:
            # With this option ptxas fails, in the self-test's process only.
            patch.setenv("PTXAS_OPTIONS", "--no-such-option")
        assert backend.supports_gluon() is not is_broken
    implementation.assert_matches_reference(problem, problem.run_attention(backend))
    assert backend.get_attention_kernel_names() == [expected_kernel]
    assert (tmp_path / "result").exists()
