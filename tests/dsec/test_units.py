import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec import InvalidSpec
from dsec.units import format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (512, 512),
        ("512", 512),
        ("512M", 512 << 20),
        ("2GiB", 2 << 30),
        ("1.5gb", 3 << 29),
        (" 1 k\n", 1024),
        (".5Ki", 512),
    ],
)
def test_sizes_are_powers_of_1024_however_they_are_spelt(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        (2, 2),
        ("0.5", 0.5),
        ("30s", 30),
        ("5M", 300),
        ("250ms", 0.25),
        ("1h30m", 5400),
        ("1h 30m 5s", 5405),
        ("2d", 172800),
        ("10 Seconds", 10),
        ("1 hour", 3600),
        (datetime.timedelta(minutes=2), 120),
    ],
)
def test_times_may_have_several_terms(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize(
    "bad", ["lots", "", "-1", -1, "1,5", "1e3", True, None, float("nan"), float("inf"), b"1", "1h30"]
)
def test_what_is_malformed_or_ambiguous_is_refused_by_name(parse, bad):
    with pytest.raises(InvalidSpec, match=r"^the field: "):
        parse(bad, "the field")


@given(st.text("0123456789. hmsdkgib-", max_size=12) | st.text(max_size=5))
def test_any_text_is_a_value_or_an_invalid_spec(text):
    for parse in (parse_size, parse_duration):
        try:
            value = parse(text)
        except InvalidSpec:
            continue
        assert value >= 0


@given(st.integers(0, 1 << 50))
def test_a_size_that_was_printed_reads_back_to_four_digits(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=1e-3)
