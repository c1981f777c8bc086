"""A loop that declares its progress, and then retries for ever while still printing.

stallscope watch --stall-after 2 -- python examples/watch_progress.py
"""

import time

from stallscope.harness import progress


def fetch(batch: int) -> None:
    while batch == 5:
        print("retrying")
        time.sleep(0.5)


if __name__ == "__main__":
    for batch in range(10):
        fetch(batch)
        progress()
