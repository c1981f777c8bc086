"""reproduce.py for a trace with timed cancellations."""

import subprocess
import sys

from support.scripted_server import Handler, get_long_requests, start_scripted_server

from stallscope.harness import api


def test_a_cancellation_that_had_not_happened_does_not_end_the_hang(tmp_path):
    scenario = tmp_path / "trace.yaml"
    scenario.write_text(
        "requests:\n"
        "  - {tokens: 100, cancel_after_seconds: 0}\n"
        "  - {tokens: 200, cancel_after_seconds: 6, start_after: 0}\n"
    )
    with start_scripted_server(Handler.hold) as server:
        run = api.run(scenario, url=server.url, stall_after=1, out=tmp_path / "run")
        [script] = run.folder.glob("cases/*/reproduce.py")
        server.seen.clear()
        program = (
            "import runpy, sys; names = runpy.run_path(sys.argv[1]); plan = names['PLAN']; "
            "print([each.get('cancel_after_seconds') for each in plan['requests']]); "
            "sys.exit(names['main'](sys.argv[2:], plan | {'stall_seconds': 1}))"
        )
        command = [sys.executable, "-IS", "-c", program, script, server.url]
        process = subprocess.run(command, capture_output=True, text=True)
        lengths = [len(body["prompt"]) for body in get_long_requests(server)]
    assert process.stdout.startswith("[0.0, None]\n")
    assert (process.returncode, lengths) == (1, [100, 200])
