import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.harness.engine.kv_cache import BlockPool
from stallscope.harness.engine.policy import SchedulerPolicy
from stallscope.harness.engine.request import Request
from stallscope.harness.engine.scheduler import RequestRejectedError, Scheduler
from stallscope.harness.engine.sizing import PoolSpec
from stallscope.harness.targets.engine.samples import EngineDetectorConfig
from stallscope.scenarios.traces import TokenSegment

FULL, SLIDING = PoolSpec("full"), PoolSpec("sliding", 64)
CHUNKED, STATE = PoolSpec("chunked", 100), PoolSpec("state")


def create_scheduler(full_blocks, second_blocks, budget, second=SLIDING, block_size=16):
    pools = [
        BlockPool(spec, block_count, block_size, budget)
        for spec, block_count in ((FULL, full_blocks), (second, second_blocks))
    ]
    return Scheduler(pools, table_width=1024, policy=SchedulerPolicy())


def create_request(stream, prompt_length, final_length):
    return Request(stream, prompt_length, (TokenSegment(stream, 0, final_length),))


def run_requests(scheduler, *requests, burst_tokens=1):
    for request in requests:
        scheduler.submit_request(request)
    steps = []
    while scheduler.running or scheduler.waiting:
        steps.append(scheduler.schedule_step(burst_tokens))
        scheduler.commit_step(steps[-1])
    return [[(chunk.start, chunk.stop) for chunk in step] for step in steps]


def assert_blocks_are_conserved(scheduler):
    for index, pool in enumerate(scheduler.pools):
        allocations = [request.allocations[index] for request in scheduler.running]
        held = [block for each in allocations for block in each.get_blocks()]
        assert 0 not in held
        assert len(held) == sum(each.block_count for each in allocations)
        assert len(set(held)) + pool.free_count == pool.capacity


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    shapes=st.lists(st.tuples(st.integers(1, 400), st.integers(0, 120)), min_size=1, max_size=6),
    full_blocks=st.integers(2, 60),
    second_blocks=st.integers(2, 30),
    second=st.sampled_from([SLIDING, CHUNKED, STATE]),
    block_size=st.sampled_from([16, 16, 1, 48, 544]),
    budget=st.integers(1, 300),
    burst_tokens=st.integers(1, 40),
)
def test_every_request_ends_or_is_refused(
    shapes, full_blocks, second_blocks, second, block_size, budget, burst_tokens
):
    scheduler = create_scheduler(full_blocks, second_blocks, budget, second, block_size)
    accepted = []
    for stream, (prompt_length, output_length) in enumerate(shapes):
        request = create_request(stream, prompt_length, prompt_length + output_length)
        try:
            scheduler.submit_request(request)
            accepted.append(request)
        except RequestRejectedError:
            continue
    livelock_preemptions = EngineDetectorConfig.model_fields["livelock_preemptions"].default
    while scheduler.running or scheduler.waiting:
        chunks = scheduler.schedule_step(burst_tokens)
        assert 0 < sum(chunk.token_count for chunk in chunks) <= budget
        assert scheduler.preemptions_without_progress < livelock_preemptions
        assert_blocks_are_conserved(scheduler)
        scheduler.commit_step(chunks)
    assert all(request.computed == request.final_length for request in accepted)
    assert_blocks_are_conserved(scheduler)


def test_longer_request_reuses_whole_blocks_of_the_prefix():
    scheduler = create_scheduler(20, 20, budget=200)
    run_requests(scheduler, create_request(0, 100, 100))
    assert run_requests(scheduler, create_request(0, 150, 150)) == [[(96, 150)]]
    assert run_requests(scheduler, create_request(1, 150, 150)) == [[(0, 150)]]


def test_block_in_which_two_prompts_diverge_is_not_shared():
    scheduler = create_scheduler(20, 20, budget=200)
    run_requests(scheduler, create_request(0, 100, 100))
    branch = Request(1, 90, (TokenSegment(0, 0, 47), TokenSegment(1, 47, 90)))
    assert run_requests(scheduler, branch) == [[(32, 90)]]


@pytest.mark.parametrize(("spec", "block_count"), [(SLIDING, 8), (CHUNKED, 11), (STATE, 3)])
def test_recycling_pool_serves_a_prompt_far_larger_than_itself(spec, block_count):
    scheduler = create_scheduler(64, block_count, budget=32, second=spec)
    assert run_requests(scheduler, create_request(0, 1000, 1000))[-1] == [(992, 1000)]


def test_recurrent_state_aligns_chunks_and_resumes_only_where_a_chunk_ended():
    scheduler = create_scheduler(20, 20, budget=1200, second=STATE, block_size=544)
    steps = run_requests(scheduler, create_request(0, 2000, 2000))
    assert steps == [[(0, 1088)], [(1088, 1632)], [(1632, 2000)]]
    # No state was written at 544, so the cached attention block there is of no use.
    assert run_requests(scheduler, create_request(0, 600, 600)) == [[(0, 544)], [(544, 600)]]
    assert run_requests(scheduler, create_request(0, 1700, 1700)) == [[(1632, 1700)]]


def test_budget_below_the_block_size_still_advances_a_recurrent_model():
    scheduler = create_scheduler(20, 3, budget=400, second=STATE, block_size=544)
    steps = run_requests(scheduler, create_request(0, 700, 700))
    assert steps == [[(0, 400)], [(400, 544)], [(544, 700)]]


def test_decode_rows_come_first():
    scheduler = create_scheduler(40, 40, budget=50)
    steps = run_requests(scheduler, create_request(0, 10, 14), create_request(1, 100, 100))
    assert steps[1] == [(10, 11), (40, 89)]


def test_request_decodes_in_bursts_only_while_it_is_alone():
    requests = create_request(0, 10, 29), create_request(1, 10, 11)
    steps = run_requests(create_scheduler(40, 40, budget=50), *requests, burst_tokens=8)
    assert steps[1:] == [[(10, 11), (10, 11)], [(11, 19)], [(19, 27)], [(27, 28)], [(28, 29)]]


def test_pool_never_allocates_its_null_block():
    pool = BlockPool(FULL, 5, block_size=16, step_tokens=16)
    assert np.sort(pool.allocate_blocks(4)).tolist() == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="1 blocks requested from the full pool, 0 free"):
        pool.allocate_blocks(1)
