"""The watcher of one pytest process. It daemonizes, so that no test sees it as a child."""

import json
import os
import sys

import psutil

from stallscope.harness.pytest_plugin.protocol import WatcherConfig

if __name__ == "__main__":
    config = WatcherConfig(*json.loads(sys.argv[1]))
    # Opened while pytest still waits, since a test may exit it during the import below.
    pytest = psutil.Process(config.pid)
    if watcher_pid := os.fork():
        print(watcher_pid, flush=True)
        os._exit(0)
    from stallscope.harness.pytest_plugin.supervisor import supervise_pytest

    supervise_pytest(pytest, config)
