"""Real pytest runs, each in a process of its own."""

import os
import signal
import subprocess
import sys
import uuid
from xml.etree import ElementTree

import pytest
from support.cli import _MARK, find_marked_processes, read_report, run_stallscope, wait_until

SUITE = """
import ctypes, os, subprocess, sys, threading, time, pytest
from stallscope.harness import progress

def lock_natively():
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)

def test_before(): pass
def test_wrong(): assert 1 == 2
def test_skipped(): pytest.skip("not here")
{}
def test_after(): pass
"""
GIL_HELD = "def test_it(): lock_natively()"


def run_pytest(directory, tests, *options, stdin="", watched=True, launcher=(), variables=()):
    (directory / "test_suite.py").write_text(SUITE.format(tests))
    (directory / "pytest.ini").write_text("[pytest]\n")
    mark = uuid.uuid4().hex
    plugin_options = ["--stallscope", "--stallscope-out", "run"] * watched
    command = [sys.executable, "-m", "pytest", "--junitxml=junit.xml", *plugin_options, *options]
    try:
        completed = subprocess.run(
            [*launcher, *command],
            cwd=directory,
            env=os.environ | dict(variables) | {_MARK: mark},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=120,
        )
        wait_until(lambda: not find_marked_processes(mark), 20)
    finally:
        for leftover in find_marked_processes(mark):
            leftover.kill()
    return completed


def read_cases(directory):
    return {case["id"].partition("::")[2]: case for case in read_report(directory / "run")["cases"]}


def read_verdicts(directory):
    return {name: case["verdict"] for name, case in read_cases(directory).items()}


def read_junit(directory):
    """From each test's name to its failure or skip, or None."""
    cases = ElementTree.parse(directory / "junit.xml").iter("testcase")
    return {
        case.get("name"): next((e.get("message") for e in case if e.get("message")), None)
        for case in cases
    }


EARLIER = {"test_before": "pass", "test_wrong": "crash", "test_skipped": "skipped"}


def test_a_deadlock_fails_its_test_long_before_the_timeout_and_the_run_goes_on(tmp_path):
    tests = """
def test_it():
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    stuck = threading.Thread(target=threading.Event().wait)
    stuck.start()
    threading.Event().wait()
"""
    completed = run_pytest(tmp_path, tests, "--timeout=1000")
    assert completed.returncode == 1, completed.stdout + completed.stderr
    assert read_verdicts(tmp_path) == EARLIER | {"test_it": "hang", "test_after": "pass"}
    assert "Proven deadlock" in read_junit(tmp_path)["test_it"]
    assert read_cases(tmp_path)["test_it"]["location"]["summary"].startswith("test_it (")
    assert read_cases(tmp_path)["test_it"]["rerun"].endswith("test_suite.py::test_it")
    replayed = run_stallscope("report", tmp_path / "run")
    assert (replayed.returncode, "none differ" in replayed.stdout) == (1, True)


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_a_native_hang_with_the_gil_keeps_the_earlier_results(tmp_path, method):
    completed = run_pytest(tmp_path, GIL_HELD, "--timeout=1000", f"--timeout-method={method}")
    assert completed.returncode != 0
    assert "test_suite.py::test_it cannot be interrupted" in completed.stderr
    assert read_verdicts(tmp_path) == EARLIER | {"test_it": "hang"}
    assert "lock_natively" in read_cases(tmp_path)["test_it"]["location"]["summary"]
    junit = read_junit(tmp_path)
    assert junit.pop("test_it").startswith("hang (host_deadlock)")
    assert junit == {"test_before": None, "test_wrong": "assert 1 == 2", "test_skipped": "not here"}


def test_at_the_timeout_only_a_blocked_test_is_a_hang(tmp_path):
    tests = """
@pytest.mark.timeout(1)
def test_blocked(): time.sleep(1000)

@pytest.mark.timeout(1)
def test_computing():
    while True: pass

@pytest.mark.timeout(1, func_only=True)
def test_advancing():
    while True:
        progress()
        time.sleep(0.05)

def test_quiet(): threading.Event().wait(2)
"""
    completed = run_pytest(tmp_path, tests)
    assert "4 failed, 3 passed, 1 skipped" in completed.stdout, completed.stdout + completed.stderr
    assert read_verdicts(tmp_path) == EARLIER | {
        "test_blocked": "hang",
        "test_computing": "over_budget",
        "test_advancing": "over_budget",
        "test_quiet": "pass",
        "test_after": "pass",
    }


def test_a_teardown_that_hangs_as_well_does_not_block_the_run(tmp_path):
    tests = """
@pytest.fixture
def lock():
    lock = threading.Lock()
    yield lock
    lock.acquire()

def test_it(lock):
    lock.acquire()
    lock.acquire()
"""
    completed = run_pytest(tmp_path, tests, "-p", "no:timeout")
    assert completed.returncode == 1, completed.stdout + completed.stderr
    assert read_verdicts(tmp_path) == EARLIER | {"test_it": "hang", "test_after": "pass"}


def test_under_xdist_only_the_worker_is_lost(tmp_path):
    completed = run_pytest(tmp_path, GIL_HELD, "-n", "2")
    assert completed.returncode == 1, completed.stdout + completed.stderr
    assert read_verdicts(tmp_path) == EARLIER | {"test_it": "hang", "test_after": "pass"}
    assert "Proven deadlock" in read_junit(tmp_path)["test_it"]
    assert read_cases(tmp_path)["test_it"]["evidence"]["stacks"]


def test_it_is_disabled_under_a_debugger(tmp_path):
    tests = """
@pytest.mark.timeout(1)
def test_it():
    breakpoint()
"""
    completed = run_pytest(tmp_path, tests, "-k", "test_it", stdin="!time.sleep(3)\ncontinue\n")
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert read_verdicts(tmp_path) == {"test_it": "pass"}


def test_the_death_of_pytest_is_attributed_to_its_test(tmp_path):
    # A shell reaps it at once, which is before the watcher has finished its imports.
    run_pytest(tmp_path, "def test_it(): os._exit(9)", launcher=["sh", "-c", '"$@"; exit', "sh"])
    assert read_verdicts(tmp_path) == EARLIER | {"test_it": "crash"}
    assert "died" in read_junit(tmp_path)["test_it"]


def test_the_death_of_an_xdist_worker_is_named(tmp_path):
    run_pytest(tmp_path, "def test_it(): os._exit(9)", "-n", "1")
    assert "crashed while running" in read_cases(tmp_path)["test_it"]["summary"]


def test_a_skipped_subtest_does_not_skip_its_test(tmp_path):
    tests = """
def test_it(subtests):
    with subtests.test():
        pytest.skip("not this one")
"""
    run_pytest(tmp_path, tests)
    assert read_verdicts(tmp_path) == EARLIER | {"test_it": "pass", "test_after": "pass"}


def test_a_frozen_clock_and_a_fake_file_system_change_no_verdict(tmp_path):
    tests = """
@pytest.fixture(scope="class")
def frozen():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: 0.0)
        yield

@pytest.mark.usefixtures("frozen")
class TestFaked:
    def test_first(self): pass
    def test_slow(self): time.sleep(1.5)
    def test_stuck(self, monkeypatch):
        def absent(*_, **__): raise FileNotFoundError
        monkeypatch.setattr(os, "write", absent)
        monkeypatch.setattr("pathlib.Path.read_text", absent)
        threading.Event().wait()
"""
    run_pytest(tmp_path, tests, "--timeout=60")
    verdicts = read_verdicts(tmp_path)
    assert (verdicts["TestFaked::test_slow"], verdicts["TestFaked::test_stuck"]) == ("pass", "hang")
    assert verdicts["test_after"] == "pass"


def test_the_timeout_holds_in_the_teardown_of_a_failed_test(tmp_path):
    tests = """
def test_it(request):
    request.addfinalizer(lambda: time.sleep(1000))
    assert False
"""
    run_pytest(tmp_path, tests, "--timeout=2")
    assert read_verdicts(tmp_path) == EARLIER | {"test_it": "hang", "test_after": "pass"}


def test_a_watcher_that_fails_restores_the_timeout(tmp_path):
    tests = """
def test_it():
    os.rename("run/cases", "elsewhere")
    open("run/cases", "w").close()
    time.sleep(1000)
"""
    completed = run_pytest(tmp_path, tests, "--timeout=2", "-k", "test_it")
    assert "no longer watched" in completed.stderr
    assert "from pytest-timeout" in read_junit(tmp_path)["test_it"]


def test_a_used_directory_is_refused(tmp_path):
    (tmp_path / "run/cases").mkdir(parents=True)
    completed = run_pytest(tmp_path, "")
    assert completed.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--stallscope-out: run already holds a run" in completed.stderr


def test_a_run_that_does_not_ask_loads_nothing_more(tmp_path):
    tests = """
def test_it():
    loaded = {name for name in sys.modules if name.startswith(("stallscope.", "pydantic", "torch"))}
    assert loaded == {f"stallscope.harness{end}" for end in ("", ".pytest_plugin", ".heartbeat")}
"""
    completed = run_pytest(tmp_path, tests, "-k", "test_it", watched=False)
    assert completed.returncode == 0, completed.stdout
    assert not (tmp_path / "runs").exists()


def test_the_fixture_runs_a_scenario(stallscope_run):
    with pytest.raises(pytest.fail.Exception, match=r"hang \(admission_stall\)"):
        stallscope_run("swa-admission", device="cpu", modes="single")
    completed = stallscope_run("swa-admission", device="cpu", modes="single", fault="none")
    assert {case.verdict for case in completed.report.cases} == {"pass"}


def test_a_hang_fails_an_xfail_test_and_one_that_catches_the_interrupt(tmp_path):
    tests = """
@pytest.mark.xfail(reason="known")
def test_it(): threading.Event().wait()

def test_it_catches():
    with pytest.raises(BaseException):
        threading.Event().wait()

@pytest.mark.xfail
def test_it_fails(): assert False
"""
    completed = run_pytest(tmp_path, tests, "-k", "test_it", variables={"HOME": str(tmp_path)})
    assert (completed.returncode, "2 failed" in completed.stdout) == (1, True), completed.stdout
    expected = {"test_it": "hang", "test_it_catches": "hang", "test_it_fails": "skipped"}
    assert read_verdicts(tmp_path) == expected
    assert "Proven deadlock" in read_junit(tmp_path)["test_it"]
    messages = [path.read_text() for path in tmp_path.glob("run/cases/*/message.txt")]
    assert [str(tmp_path) in message for message in messages] == [False, False]


def test_sigterm_keeps_the_stack_of_the_running_test(tmp_path):
    tests = """
def poll_forever():
    subprocess.Popen(["sh", "-c", "sleep 0.5; kill $PPID"])
    while True: time.sleep(0.1)

def test_it(): poll_forever()
"""
    assert run_pytest(tmp_path, tests).returncode == -signal.SIGTERM
    assert read_verdicts(tmp_path) == EARLIER | {"test_it": "inconclusive"}
    assert read_cases(tmp_path)["test_it"]["location"]["summary"].startswith("poll_forever (")


def test_termination_is_graceful_and_junit_names_match_pytests(tmp_path):
    tests = """
class TestGroup:
    @pytest.mark.parametrize("value", ["a::b[<&>]"])
    def test_named(self, value, record_property):
        record_property("key", 3)
        print("captured")

    def test_error(self, missing_fixture): pass

def test_it():
    script = "import signal; signal.signal(15, lambda *_: exit(open('saved', 'w').close()))"
    subprocess.Popen([sys.executable, "-c", script + "; import queue; queue.Queue().get()"])
    lock_natively()
"""

    def read_structure():
        return [
            (case.get("classname"), case.get("name"), {child.tag for child in case.iter()})
            for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
        ]

    options = ["--junit-prefix=nightly", "-o", "junit_logging=system-out"]
    run_pytest(tmp_path, tests, *options, "-k", "not test_it and not test_after", watched=False)
    expected = read_structure()
    assert run_pytest(tmp_path, tests, *options).returncode == -signal.SIGTERM
    assert read_structure()[:-1] == expected
    assert (tmp_path / "saved").exists()


def test_a_secret_in_the_id_of_a_passed_test_is_redacted(tmp_path):
    tests = """
@pytest.mark.parametrize("setting", ["plain", "api_key=Xk29dLq7Pw44"])
def test_it(setting): pass
"""
    run_pytest(tmp_path, tests, "-k", "test_it")
    assert list(read_verdicts(tmp_path).values()) == ["pass", "pass"]
    assert "Xk29dLq7Pw44" not in (tmp_path / "run/report.json").read_text()
