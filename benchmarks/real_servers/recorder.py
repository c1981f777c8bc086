"""Records raw probe, NVML and metrics readings, so that detector rules can be checked offline."""

import json
import re
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
import psutil
from server import Server

from stallscope.harness.process.tree import ProcessTree
from stallscope.harness.watchdog.samplers.gpu import GpuSampler
from stallscope.harness.watchdog.samplers.probe.reader import ProbeReader

_INTERVAL_SECONDS = 0.1
_METRICS_PERIOD = 3
_HISTOGRAM_OR_COMMENT = re.compile(r"#|\w+_(bucket|created|sum|count)\b|python_|process_|http_")


class Recorder:
    """Writes the readings of one stage beside its run directory."""

    def __init__(self, server: Server, directory: Path) -> None:
        self._url, self._pid, self._path = server.url, server.pid, directory.with_suffix(".jsonl")
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._record_readings, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join(5)

    def _record_readings(self) -> None:
        tree, start_time, reading_count = (
            ProcessTree(psutil.Process(self._pid)),
            time.monotonic(),
            0,
        )
        with (
            ProbeReader.from_pid(self._pid) as reader,
            closing(GpuSampler(_read_gpu_uuid(reader))) as gpu_sampler,
            httpx.Client(base_url=self._url, trust_env=False, timeout=0.3) as client,
            self._path.open("w") as file,
        ):
            while not self._is_closed.wait(_INTERVAL_SECONDS):
                probe, gpu = reader.read_sample(), gpu_sampler.read_sample(tree)
                reading = {
                    "seconds": round(time.monotonic() - start_time, 3),
                    "probe": probe and probe.model_dump(exclude_defaults=True),
                    "gpu": gpu and gpu.model_dump(exclude_none=True),
                }
                reading_count += 1
                if reading_count % _METRICS_PERIOD == 0:
                    with suppress(httpx.HTTPError):
                        lines = client.get("/metrics", follow_redirects=True).text.splitlines()
                        reading["metrics"] = [
                            x for x in lines if not _HISTOGRAM_OR_COMMENT.match(x)
                        ]
                print(json.dumps(reading), file=file, flush=True)


def _read_gpu_uuid(reader: ProbeReader) -> str | None:
    sample = reader.read_sample()
    return sample.ranks[0].gpu_uuid if sample and sample.ranks else None
