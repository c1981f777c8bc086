"""Measures stallscope on the server that serve.py runs. See docs/real-servers.md.

Each stage prints one JSON line, and a failed stage does not stop the next. DIRECTORY gets
results.jsonl, each stage's run directory and log, and with --record the raw readings.
"""

import argparse
import json
import time
import traceback
from contextlib import closing, nullcontext
from pathlib import Path

import fuzz_stages
import monitor_stages
import output_stages
import probe_stages
from recorder import Recorder
from server import Server

STAGES = probe_stages.STAGES | monitor_stages.STAGES | fuzz_stages.STAGES | output_stages.STAGES


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("directory", type=lambda text: Path(text).absolute(), help="as for serve.py")
    add_argument("stages", nargs="+", choices=STAGES, metavar="STAGE", help=", ".join(STAGES))
    add_argument("--suffix", default="", help="for the run directories of repeated stages")
    add_argument("--record", action="store_true", help="saves probe, NVML and metrics readings")
    add_argument("--start-timeout", type=float, default=600)
    add_argument("--stage-timeout", type=float, default=20, help="for a command on a fault")
    add_argument("--seconds", type=float, default=600, help="of a soak, a fuzz or all cost pairs")
    add_argument("--count", type=int, default=200, help="healthy requests or comparisons")
    add_argument("--long-tokens", type=int, default=262_145, help="the longest healthy prompt")
    add_argument("--stall-tokens", type=int, default=65_537, help="a prompt that is not admitted")
    add_argument("--idle-seconds", type=float, default=5, help="the mean idle period of a soak")
    add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    server = Server(options.directory, options.start_timeout)
    for stage in options.stages:
        start_time, directory = time.monotonic(), options.directory / f"{stage}{options.suffix}"
        try:
            with closing(Recorder(server, directory)) if options.record else nullcontext():
                result = STAGES[stage](server, directory, options)
        except Exception:
            result = {"error": traceback.format_exc(-2)[-700:]}
        seconds = round(time.monotonic() - start_time, 1)
        line = json.dumps({"stage": directory.name, "seconds": seconds, **result})
        print(line, flush=True)
        with (options.directory / "results.jsonl").open("a") as file:
            print(line, file=file)


if __name__ == "__main__":
    main()
