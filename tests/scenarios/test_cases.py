import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.scenarios.cases import Case, expand_scenario
from stallscope.scenarios.lengths import MAX_TOKENS
from stallscope.scenarios.schema import MODES, Scenario


def make_case(mode="single", tokens=10_000, model="tiny", layers="period", **engine):
    return Case(scenario="s", mode=mode, tokens=tokens, model=model, layers=layers, engine=engine)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(1, MAX_TOKENS), min_size=1, max_size=6),
    st.lists(st.sampled_from(MODES), min_size=1, max_size=6),
)
def test_expansion_gives_each_pair_once_shortest_first(tokens, modes):
    cases = expand_scenario(Scenario(name="s", model="tiny", tokens=tokens, modes=modes, seed=7))
    assert {(each.tokens, each.mode) for each in cases} == {(n, m) for n in tokens for m in modes}
    assert len({each.id for each in cases}) == len(cases)
    assert [each.tokens for each in cases] == sorted(each.tokens for each in cases)
    for each in cases:
        assert each.seed == 7
        assert 1 <= each.step_tokens <= each.tokens
        assert Case.model_validate(each.model_dump(mode="json")) == each


def test_id():
    assert make_case("chunked", 4097).id == "s-tiny-chunked-4097"


@pytest.mark.parametrize(
    ("mode", "engine", "step_tokens"),
    [
        ("single", {}, 10_000),
        ("single", {"token_budget": "2K"}, 2048),
        ("chunked", {}, 5000),
        ("chunked", {"token_budget": 512}, 512),
        ("incremental", {}, 2048),
        ("incremental", {"increment": 100}, 116),
        ("decode", {}, 8192),
    ],
)
def test_step_tokens(mode, engine, step_tokens):
    assert make_case(mode, **engine).step_tokens == step_tokens


def test_skip_reasons():
    assert make_case(model="embeddinggemma-2").skip_reason is None
    assert "bidirectional" in make_case("chunked", model="embeddinggemma-2").skip_reason
    assert make_case(max_length=10_000).skip_reason is None
    assert "max_length of 9,999" in make_case(max_length=9999).skip_reason


def test_period_of_a_sharing_model_includes_the_sources():
    stack = make_case(model="gemma-4-e4b").get_layer_stack()
    assert [(layer.index, layer.kv_source) for layer in stack] == [
        (22, 22),
        (23, 23),
        (24, 22),
        (25, 22),
        (26, 22),
        (27, 22),
    ]


def test_tensor_parallel_replicates_kv_heads_below_the_rank_count():
    stack = make_case(model="gemma-4-31b", layers="all", tensor_parallel=8).get_layer_stack()
    assert len(stack) == 60
    assert {(layer.attention.heads, layer.attention.kv_heads) for layer in stack} == {
        (4, 2),
        (4, 1),
    }
