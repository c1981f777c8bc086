"""Sends a healthy server cases of mixed lengths and counts false alarms. See docs/servers.md."""

import argparse
import random
import sys
import tempfile

from stallscope.harness import api


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--pid", type=int)
    parser.add_argument("--lengths", type=int, default=34, help="each is run in three modes")
    parser.add_argument("--longest", type=int, default=24_000)
    arguments = parser.parse_args()

    # Squared, so that short prompts are the more common.
    fractions = random.Random(0).sample(range(1, 1000), arguments.lengths - 1)
    lengths = [
        arguments.longest,
        *(1 + int(arguments.longest * (fraction / 1000) ** 2) for fraction in fractions),
    ]
    with tempfile.TemporaryDirectory() as out:
        modes = "single,incremental,decode"
        report = api.run(
            url=arguments.url, pid=arguments.pid, tokens=lengths, modes=modes, out=out
        ).report
    print(f"{report.environment.device_name}, {min(lengths):,} to {max(lengths):,} tokens")
    print(f"{report.verdict_summary} in {report.seconds:.0f} s")
    print(f"longest step: {max(case.longest_silence or 0 for case in report.cases):.2f} s")
    for case in report.findings + report.undecided:
        print(f"{case.id}: {case.label}: {case.summary}")
    return report.exit_code


if __name__ == "__main__":
    sys.exit(main())
