from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.reports.store.plan import Plan
from stallscope.scenarios.cases import Case, expand_scenario, make_trace_case
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.loader import load_scenario
from stallscope.scenarios.serializer import serialize_scenario
from stallscope.scenarios.traces import TraceRequest, resolve_token_segments

EXAMPLE = """
model: tiny
requests:
  - {tokens: 40K, output_tokens: 8}
  - {tokens: 64K, start_seconds: 0.2, prefix: {request: 0, tokens: 32K}, cancel_after_seconds: 1}
  - {tokens: 8K, start_after: 1, count: 4}
"""


@pytest.fixture
def load_text(tmp_path):
    def load(text, **overrides):
        (tmp_path / "s.yaml").write_text(text)
        return load_scenario(str(tmp_path / "s.yaml"), overrides)

    return load


def dump_trace(case):
    return [request.model_dump(exclude_defaults=True) for request in case.build_trace()]


def test_requests_expand_to_one_case_that_survives_serialization(load_text):
    (case,) = expand_scenario(load_text(EXAMPLE).on_gpu)
    assert case.id == "s-tiny-trace-65536"
    assert dump_trace(case)[2:] == [{"tokens": 8192, "start_after": 1}] * 4
    assert expand_scenario(load_text(serialize_scenario(case)).on_gpu) == [case]
    assert Case.model_validate_json(case.model_dump_json()) == case


def test_serialization_can_omit_the_model():
    case = Case(scenario="s", model="tiny", layers=2, mode="single", tokens=9)
    assert (
        serialize_scenario(case, include_model=False) == "name: s\ntokens: [9]\nmodes: [single]\n"
    )


def test_references_are_renumbered_when_counts_expand(load_text):
    text = """
    requests:
      - {tokens: 9, count: 2, interval_seconds: 0.5}
      - {tokens: 7, start_after: 0}
      - {tokens: 8, prefix: {request: 1, tokens: 3}}
    """
    (case,) = expand_scenario(load_text(text, concurrency=2).on_gpu)
    assert dump_trace(case)[4:] == [
        {"tokens": 9},
        {"tokens": 9, "start_seconds": 0.5},
        {"tokens": 7, "start_after": [4, 5]},
        {"tokens": 8, "prefix": {"request": 6, "tokens": 3}},
    ]


def test_modes_neighbours_and_concurrency_are_short_forms():
    engine = {"increment": 60, "decode_tokens": 8, "neighbours": [{"tokens": 5}]}
    fields = {"scenario": "s", "model": "tiny", "tokens": 100, "engine": engine}
    neighbour = {"tokens": 5, "output_tokens": 64}
    after_neighbour = {"start_after": 0, "start_on": "first_token"}
    assert dump_trace(Case(mode="decode", **fields)) == [
        neighbour,
        {"tokens": 92, "output_tokens": 8, **after_neighbour},
    ]
    case = Case(mode="incremental", concurrency=2, **fields)
    assert dump_trace(case) == [
        neighbour,
        {"tokens": 60, **after_neighbour},
        {"tokens": 100, "start_after": 1, "prefix": {"request": 1, "tokens": 60}},
        {"tokens": 60, **after_neighbour},
        {"tokens": 100, "start_after": 3, "prefix": {"request": 3, "tokens": 60}},
    ]
    assert resolve_token_segments(case.build_trace())[2::2] == [((1, 0, 100),), ((2, 0, 100),)]
    assert make_trace_case(case, "s", case.build_trace()).build_trace() == case.build_trace()


@settings(derandomize=True, deadline=None, database=None)
@given(st.data())
def test_segments_share_exactly_the_declared_prefixes(data):
    trace, expected = [], []
    for index in range(data.draw(st.integers(1, 6))):
        source = data.draw(st.integers(-1, index - 1))
        shared = data.draw(st.integers(1, trace[source].tokens)) if source >= 0 else 0
        request = TraceRequest(
            tokens=shared + data.draw(st.integers(0 if shared else 1, 3)),
            output_tokens=data.draw(st.integers(0, 1)),
            prefix={"request": source, "tokens": shared} if shared else None,
        )
        inherited = expected[source][:shared] if shared else []
        expected.append(inherited + [index] * (request.final_length - shared))
        trace.append(request)
    actual = [
        [stream for stream, start, stop in segments for _ in range(start, stop)]
        for segments in resolve_token_segments(tuple(trace))
    ]

    def compare_all_pairs(rows):
        return [[a == b for a, b in zip(x, y, strict=False)] for x in rows for y in rows]

    assert compare_all_pairs(actual) == compare_all_pairs(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("requests: [{tokens: 1}, {token: 2}]", r"requests\[1\]: unknown key 'token'; did you"),
        ("requests: [{tokens: 1, start_seconds: -1}]", r"requests\[0\].start_seconds: .* 0"),
        ("requests: [{tokens: 1, start_after: 0}]", "start_after: 0, which is not an earlier"),
        ("requests: [{tokens: 1, prefix: {request: 3, tokens: 1}}]", "prefix.request: 3"),
        ("requests: [{tokens: 1}, {tokens: 5, prefix: {request: 0, tokens: 2}}]", "0 has 1 tok"),
        ("requests: [{tokens: 9}, {tokens: 1, prefix: {request: 0, tokens: 2}}]", "exceeds tok"),
        ("requests: [{tokens: 1, cancel_after_output_tokens: 1}]", "less than output_tokens"),
        ("requests: [{tokens: 1, count: 4096}, {tokens: 1}]", "4,097 requests exceed the limit"),
        ("requests: [{tokens: 16M, count: 5}]", "tokens exceed the limit of 67,108,864"),
        ("requests: [{tokens: 1, count: 9}]\nconcurrency: 500", "concurrency: 4,500 requests"),
        ("tokens: 1M\nconcurrency: 65", "concurrency: .* tokens exceed the limit"),
        ("requests: [{tokens: 1}]\ntokens: 4K", "replaces `tokens` and `modes`"),
        ("requests: [{tokens: 1}]\nmodes: single", "replaces `tokens` and `modes`"),
        ("requests: 4K", "requests: expected a list"),
        ("requests: []", "unless `requests` is given"),
        ("tokens: 1\nmodes: trace", "needs `requests`"),
    ],
)
def test_invalid_trace_is_refused_with_its_cause(load_text, text, message):
    with pytest.raises(InputError, match=message):
        load_text(text)


def test_cpu_section_replaces_either_form_of_the_workload(load_text):
    assert load_text("tokens: 4K\ncpu: {requests: [{tokens: 7}]}").on_cpu.modes == ("trace",)
    assert load_text("requests: [{tokens: 7}]\ncpu: {tokens: 9}").on_cpu.requests == ()


def test_saved_plan_keeps_its_digest():
    plan_path = Path(__file__).with_name("plan-schema-1.json")
    assert Plan.model_validate_json(plan_path.read_bytes()).compute_digest() == "506ea81465d228ff"
