import importlib.util
import os
import socket
from contextlib import suppress

import psutil
import pytest
from support import ray_nodes
from support.cli import read_report, run_stallscope, start_stallscope, wait_until

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("ray") and not os.environ.get("STALLSCOPE_REQUIRE_ALL"),
    reason="needs the ray extra",
)


@pytest.fixture(scope="module")
def cluster():
    with ray_nodes.start_cluster() as cluster:
        cluster.add_node()
        yield cluster


def list_running_cases(directory):
    return [case for case in directory.glob("cases/*") if not (case / "case.json").exists()]


def find_engine_processes(node):
    processes = []
    for process in psutil.Process(node.subreaper.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "stallscope.harness.engine.worker" in process.cmdline():
                processes.append(process)
    return processes


def test_a_lost_node_changes_no_verdict(cluster, tmp_path):
    remote, healthy = tmp_path / "remote", tmp_path / "healthy.yaml"
    healthy.write_text("model: tiny\ntokens: [4K+1, 6K]\nmodes: [single, chunked]")
    suite = ["run", healthy, "swa-admission", "kernel-barrier", "mixed-batch", "--device", "cpu"]
    second = cluster.add_node()
    arguments = [*suite, "--ray", cluster.address, "--out", remote]
    with start_stallscope(*arguments, env=ray_nodes.VARIABLES) as process:
        wait_until(lambda: len(list_running_cases(remote)) == 2 or process.poll() is not None)
        assert find_engine_processes(second), process.communicate()
        second.close()
        process.communicate()

    report = read_report(remote)
    assert (process.returncode, report["state"]) == (1, "finished")
    assert [(case["id"], case["verdict"], case["cause"]) for case in report["cases"]] == [
        *(
            (f"healthy-tiny-{mode}-{n}", "pass", None)
            for n in (4097, 6144)
            for mode in ("single", "chunked")
        ),
        ("swa-admission-tiny-incremental-4097", "pass", None),
        ("swa-admission-tiny-single-4097", "hang", "admission_stall"),
        ("kernel-barrier-tiny-incremental-4097", "pass", None),
        ("kernel-barrier-tiny-single-4097", "hang", "kernel_spin"),
        ("mixed-batch-tiny-chunked-4097", "mismatch", None),
    ]
    assert any("is retried, as its Ray node" in note for note in report["notes"])
    hangs = [case for case in report["cases"] if case["verdict"] == "hang"]
    assert len(hangs) == 2
    for case in hangs:
        assert case["evidence"]["stacks"]
        assert (remote / "cases" / case["id"] / "timeline.jsonl").stat().st_size


def test_a_killed_driver_leaves_nothing_on_the_node(cluster, tmp_path):
    node = cluster.nodes[0]
    arguments = [
        "--model",
        "tiny",
        "--tokens",
        "1M",
        "--modes",
        "chunked",
        "--ray",
        cluster.address,
    ]
    with start_stallscope("run", *arguments, "--out", tmp_path, env=ray_nodes.VARIABLES) as process:
        wait_until(lambda: list(cluster.directory.glob("0/stallscope-*/case/timeline.jsonl")))
        assert find_engine_processes(node)
        process.kill()
    wait_until(lambda: not find_engine_processes(node))
    wait_until(lambda: not list(cluster.directory.glob("0/stallscope-*")))


def test_the_budget_ends_the_wait_for_a_gpu(cluster, tmp_path):
    arguments = ["--ray", cluster.address, "--device", "cuda", "--budget", 1]
    process = run_stallscope("run", *arguments, cwd=tmp_path, env=ray_nodes.VARIABLES)
    assert (process.returncode, list(tmp_path.iterdir())) == (3, [])
    assert "before Ray had a cuda device ready" in process.stderr


def test_no_cluster_at_the_address(tmp_path):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        process = run_stallscope(
            "run", "--ray", f"127.0.0.1:{unused_socket.getsockname()[1]}", cwd=tmp_path
        )
    assert process.returncode == 2
    assert "nothing answers" in process.stderr
