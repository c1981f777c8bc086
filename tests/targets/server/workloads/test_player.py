"""The order in which a trace's requests start and end, and the prompts that they carry."""

import asyncio
import json

import pytest

from stallscope.harness.targets.server.workloads.portable.player import TracePlayer
from stallscope.harness.targets.server.workloads.portable.prompts import (
    PlannedRequest,
    generate_prompt,
)
from stallscope.harness.targets.server.workloads.portable.request_format import RequestFormat


def make_request(**fields):
    return PlannedRequest([(0, 0, 8)], **fields)


def play_trace(*requests, failing_index=None):
    """Each request gives a token every millisecond."""
    events = []

    async def send(handle):
        await handle.wait_until_due()
        events.append(f"start {handle.index}")
        try:
            for count in range(1, handle.request.output_tokens + 1):
                await asyncio.sleep(0.001)
                assert handle.index != failing_index
                handle.record_output(count)
        finally:
            events.append(f"{'cancel' if handle.is_cancelled else 'end'} {handle.index}")

    asyncio.run(TracePlayer(requests, send).play())
    return events


def test_a_request_starts_when_all_that_it_waits_for_have_ended():
    events = play_trace(
        make_request(output_tokens=20), make_request(), make_request(start_after=[0, 1])
    )
    assert events[-3:] == ["end 0", "start 2", "end 2"]


def test_a_request_can_start_at_the_first_token_of_another():
    second = make_request(start_after=[0], start_on="first_token")
    assert play_trace(make_request(output_tokens=50), second) == [
        "start 0",
        "start 1",
        "end 1",
        "end 0",
    ]


@pytest.mark.parametrize(
    "cancellation", [{"cancel_after_seconds": 0}, {"cancel_after_output_tokens": 3}]
)
def test_a_cancelled_request_releases_those_that_wait_for_it(cancellation):
    events = play_trace(
        make_request(output_tokens=10**6, **cancellation), make_request(start_after=[0])
    )
    assert events == ["start 0", "cancel 0", "start 1", "end 1"]


def test_delays_order_the_requests():
    events = play_trace(
        make_request(start_seconds=0.6), make_request(start_seconds=0.2), make_request()
    )
    assert [event for event in events if "start" in event] == ["start 2", "start 1", "start 0"]


def test_the_first_failure_ends_the_trace():
    with pytest.raises(AssertionError):
        play_trace(
            make_request(output_tokens=10**6),
            make_request(),
            make_request(start_seconds=999),
            failing_index=1,
        )


def test_prompts_share_exactly_their_common_segments():
    first = generate_prompt(PlannedRequest([(0, 0, 101)]), 0, "salt")
    second = generate_prompt(PlannedRequest([(0, 0, 70), (1, 70, 200)]), 0, "salt")
    assert (first[:70], len(second)) == (second[:70], 200)
    assert first[70:] != second[70:101]
    assert generate_prompt(PlannedRequest([(0, 0, 101)]), 0, "other")[:32] != first[:32]


def test_a_body_holds_the_prompt_as_token_ids():
    prompt = generate_prompt(PlannedRequest([(0, 0, 999)]), 0, "salt")
    body = json.loads(RequestFormat("completions").encode_body('a "%s" model', prompt, 3, False))
    assert (body["prompt"], body["model"], body["max_tokens"]) == (list(prompt), 'a "%s" model', 3)
    assert min(prompt) >= 128
