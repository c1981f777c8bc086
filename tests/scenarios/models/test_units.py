import pytest

from stallscope.scenarios.units import parse_count, parse_gib, parse_seconds


@pytest.mark.parametrize(
    ("parse", "value", "expected"),
    [
        (parse_seconds, 90, 90),
        (parse_seconds, 1e-5, 1e-5),
        (parse_seconds, "500ms", 0.5),
        (parse_seconds, " 10 MIN ", 600),
        (parse_seconds, "1h30m", 5400),
        (parse_gib, "40", 40),
        (parse_gib, "40GB", 40),
        (parse_gib, "512 MiB", 0.5),
        (parse_count, "16K", 16_384),
        (parse_count, "1.5k", 1536),
        (parse_count, "16_000", 16_000),
    ],
)
def test_units_are_converted(parse, value, expected):
    assert parse(value) == expected


@pytest.mark.parametrize("parse", [parse_seconds, parse_gib, parse_count])
@pytest.mark.parametrize("value", ["", "-1", "nan", "1e999", "3x", "1 2", "1,5", True, "9" * 99])
def test_invalid_text_is_refused_with_an_example(parse, value):
    with pytest.raises(ValueError, match=r"is not a .* such as"):
        parse(value)


def test_a_fractional_count_is_refused():
    with pytest.raises(ValueError, match="whole number"):
        parse_count("1.5")
