import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.scenarios.lengths import MAX_TOKENS, format_length, parse_length, split_list

quick = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        (4096, 4096),
        ("4096", 4096),
        ("4_096", 4096),
        ("4k", 4096),
        (" 4 K ", 4096),
        ("4\N{NO-BREAK SPACE}K", 4096),
        ("256K+1", 262_145),
        ("64K - 1", 65_535),
        ("8192+1024+200", 9416),
        ("1M-1K", 1_047_552),
        ("16M", MAX_TOKENS),
    ],
)
def test_spellings(text, tokens):
    assert parse_length(text) == tokens


@pytest.mark.parametrize(
    "text", ["", "K", "4.096", "1.5K", "4,096", "4 096", "4KB", "1e3", "-5", "4K+", True, 4096.0]
)
def test_other_forms_are_refused_by_name(text):
    with pytest.raises(ValueError, match="is not a length") as refusal:
        parse_length(text)
    assert repr(str(text)) in str(refusal.value)


@pytest.mark.parametrize("text", [0, "1K-1024", "16M+1"])
def test_out_of_range(text):
    with pytest.raises(ValueError, match="outside 1 to 16384K tokens"):
        parse_length(text)


def test_familiar_lengths_are_formatted_in_k():
    formatted = [format_length(tokens) for tokens in (7, 4096, 4097, 65_535, 9416)]
    assert formatted == ["7", "4K", "4K+1", "64K-1", "9416"]


def test_lists():
    assert split_list("4K+1,64K, 100,") == ["4K+1", "64K", "100"]
    assert split_list("4, 096") == ["4", "096"]
    assert split_list(5) == [5]
    with pytest.raises(ValueError, match="one number or two"):
        split_list("4,096")


@quick
@given(st.integers(1, MAX_TOKENS))
def test_formatted_length_round_trips(tokens):
    assert parse_length(format_length(tokens)) == tokens


@quick
@given(st.integers(2, 16_000), st.integers(-1024, 1024))
def test_k_is_1024(thousands, offset):
    assert parse_length(f"{thousands}k{offset:+}") == thousands * 1024 + offset


@quick
@given(st.text("0123456789kKmM_+-., ", max_size=12))
def test_any_text_is_a_length_in_range_or_a_named_refusal(text):
    try:
        assert 1 <= parse_length(text) <= MAX_TOKENS
    except ValueError as refusal:
        assert "is not a length" in str(refusal) or "is outside" in str(refusal)
