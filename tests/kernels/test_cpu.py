"""The CPU path over several blocks of keys, whose partial results it merges."""

import pytest

pytestmark = pytest.mark.parametrize("implementation", ["cpu"], indirect=True)

ONE_HEAD = {"head_count": 2, "kv_head_count": 1, "head_dim": 32}
FEATURES = {
    "causal": {},
    "softcap": {"softcap": 3.0},
    "sinks": {"has_sinks": True},
    "V larger than K": {"value_dim": 64},
    "window over two blocks": {"window": 8200},
    "chunk that ends in a query tile": {"chunk_size": 9000},
    "softcap and chunk": {"chunk_size": 9000, "softcap": 3.0},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_merged_blocks_match_reference(implementation, feature):
    problem = implementation.create_problem([(70, 18_030)], **ONE_HEAD | FEATURES[feature])
    implementation.assert_matches_reference(problem)


def test_cached_masks_depend_on_the_offset_in_the_chunk(implementation):
    problem = implementation.create_problem([(3100, 3100)], chunk_size=300, window=100, **ONE_HEAD)
    implementation.assert_matches_reference(problem)
