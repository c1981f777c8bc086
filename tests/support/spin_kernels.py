import triton

from stallscope.harness.engine.faults.kernel import wait_for_rows


@triton.jit
def never_ready(state):
    wait_for_rows(state, 0)
