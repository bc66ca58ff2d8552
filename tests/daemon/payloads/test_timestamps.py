import pytest

from midwatch.daemon.payloads.rejects import PayloadError
from midwatch.daemon.payloads.timestamps import TimestampParser, guess_time_scale
from midwatch.daemon.settings.subscriptions import TimestampSettings
from midwatch.engine.times import SECOND, format_time
from support.payload_decoding import EPOCH_SECONDS, TIMESTAMP

GPS_AT_2017 = 1_167_264_018  # Week 1930, second 18.


def parse_and_format(value, **settings):
    return format_time(TimestampParser(TimestampSettings(**settings)).parse_value(value))


@pytest.mark.parametrize(
    ("value", "settings", "expected"),
    [
        (EPOCH_SECONDS, {}, "2030-03-17T17:46:40Z"),
        (EPOCH_SECONDS + 0.0001, {}, "2030-03-17T17:46:40.000100Z"),
        (5.0004, {}, "1970-01-01T00:00:05.000400Z"),
        (f"{EPOCH_SECONDS}.123456789", {}, "2030-03-17T17:46:40.123456789Z"),
        (EPOCH_SECONDS * 1000 + 1, {"unit": "ms"}, "2030-03-17T17:46:40.001Z"),
        (EPOCH_SECONDS * 1e6, {"unit": "us"}, "2030-03-17T17:46:40Z"),
        (TIMESTAMP + 1, {"unit": "ns"}, "2030-03-17T17:46:40.000000001Z"),
        ("2030-03-17T19:46:40.123456789123+02:00", {}, "2030-03-17T17:46:40.123456789Z"),
        ("2030-03-17 17:46:40", {"scale": "gps"}, "2030-03-17T17:46:40Z"),
        ("2030-076T17:46:40.5", {}, "2030-03-17T17:46:40.500Z"),
        ("2016-12-31T23:59:60.5Z", {}, "2016-12-31T23:59:59.999999500Z"),
        (0, {"scale": "gps"}, "1980-01-06T00:00:00Z"),
        (GPS_AT_2017, {"scale": "gps"}, "2017-01-01T00:00:00Z"),
        (GPS_AT_2017 - 0.5, {"scale": "gps"}, "2016-12-31T23:59:59.999999500Z"),
        (GPS_AT_2017 - 2, {"scale": "gps"}, "2016-12-31T23:59:59Z"),
        (21_550 * 86_400 + 37, {"scale": "tai"}, "2017-01-01T00:00:00Z"),
        (EPOCH_SECONDS + 37, {"scale": "tai", "epoch": "1970-01-01"}, "2030-03-17T17:46:40Z"),
        (0, {"scale": "j2000"}, "2000-01-01T11:58:55.816Z"),
        (EPOCH_SECONDS, {"unit": "ms", "epoch": "2030-01-01T00:00:00Z"}, "2030-01-22T23:46:40Z"),
    ],
)
def test_timestamp_is_parsed(value, settings, expected):
    assert parse_and_format(value, **settings) == expected


def test_order_is_preserved_through_an_inserted_utc_second():
    parser = TimestampParser(TimestampSettings(scale="gps"))
    times = [parser.parse_value(GPS_AT_2017 + step / 100) for step in range(-300, 200)]
    assert times == sorted(set(times))


@pytest.mark.parametrize(
    ("value", "unit", "suggested_unit"),
    [
        (EPOCH_SECONDS * 1000, "s", "ms"),
        (TIMESTAMP, "s", "ns"),
        (EPOCH_SECONDS, "ns", "s"),
        (EPOCH_SECONDS * 1000, "us", "ms"),
    ],
)
def test_an_implausible_time_suggests_the_unit(value, unit, suggested_unit):
    with pytest.raises(PayloadError, match=f"unit: {suggested_unit}}}` it would be in 2030-03"):
        parse_and_format(value, unit=unit)


@pytest.mark.parametrize(
    "value",
    [
        *(
            True,
            [EPOCH_SECONDS],
            float("nan"),
            1e300,
            10**400,
            "",
            "now",
            "17/03/2030 17:46",
            "1e99",
        ),
        *(
            "2030-02-30T00:00:00Z",
            "2030-366T00:00:00",
            "2030-03-17T17:46:61Z",
            "9999-01-01T00:00:00",
        ),
    ],
)
def test_invalid_timestamp_is_rejected(value):
    with pytest.raises(PayloadError) as caught:
        parse_and_format(value)
    assert caught.value.reason == "bad_time"


def test_time_scale_is_guessed_from_receipt_time():
    assert guess_time_scale((EPOCH_SECONDS - 315_964_800 + 18) * SECOND, TIMESTAMP) == "gps"
    assert guess_time_scale(TIMESTAMP, TIMESTAMP) is None
    assert guess_time_scale(100 * SECOND, TIMESTAMP) is None
