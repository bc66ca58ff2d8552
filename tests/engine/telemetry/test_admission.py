import numpy as np

from midwatch.engine.telemetry.admission import OUTCOMES
from midwatch.engine.telemetry.samples import STALE
from support.source_driver import DAY, SourceDriver, make_table, to_iso_time


def test_values_that_are_not_finite_are_counted_and_huge_ones_need_no_scaling():
    driver = SourceDriver()
    seconds = np.arange(0, 2 * DAY, 60)
    values = np.resize([4.1e9, 4.2e9, np.nan, 4.1e9], len(seconds))
    driver.send(*zip(seconds.tolist(), ["flux"] * len(seconds), values.tolist(), strict=True))
    driver.send((2 * DAY, "flux", np.inf), (2 * DAY, "flux", 9e9))
    driver.finish_input()
    assert driver.outcomes["not_finite"] == len(seconds) // 4 + 1
    assert [(message.detected_at, message.value) for message in driver.episodes] == [
        (to_iso_time(2 * DAY), 9e9)
    ]
    assert np.isfinite(driver.episodes[0].score)


def test_the_channel_cap_never_evicts_or_rejects_a_configured_channel():
    limits = {"limits": {"high": 5}}
    driver = SourceDriver(caps={"channels": 100}, channels={"amps": limits, "late": limits})
    driver.send((0, "amps", 1.0))
    driver.send(*((1, f"junk{index}", 1.0) for index in range(50_000)))
    status = driver.source.get_status(include_channels=True)
    assert (len(status.channels), driver.outcomes["over_channel_cap"]) == (100, 49_901)
    assert status.over_cap[0] == "junk99"
    assert len(driver.send((2, "amps", 9.0), (2, "late", 9.0))) == 2


def test_category_count_and_name_length_are_capped():
    driver = SourceDriver(caps={"words": 4, "name_length": 10})
    driver.send(*((second, "mode", f"M{second}") for second in range(6)))
    driver.send((7, "x" * 11, 1.0), (7, "mode", "y" * 11), (8, "mode", "M2"))
    assert driver.outcomes == {"over_word_cap": 2, "name_length": 2}
    assert (driver.accepted_count, driver.get_channel_status("mode").text) == (5, "M2")


def test_text_on_a_numeric_channel_is_stored_and_limits_still_apply():
    driver = SourceDriver(channels={"volts": {"limits": {"low": 24}}})
    assert not driver.send((0, "volts", 28.0), (1, "volts", "ERR"))
    assert (driver.outcomes["word_for_number"], driver.get_channel_status("volts").text) == (
        1,
        "ERR",
    )
    assert driver.send((2, "volts", 19.0))
    assert set(driver.outcomes) <= set(OUTCOMES)


def test_a_staleness_notice_is_not_a_duplicate_of_the_value_with_its_timestamp():
    driver = SourceDriver()
    driver.send((50, "temp", 20.0))
    driver.send((50, "temp", 20.0, STALE))
    assert (driver.get_channel_status("temp").coverage, driver.outcomes["repeat"]) == ("stale", 0)
    driver.send((51, "temp", 20.0))
    assert driver.get_channel_status("temp").coverage == "warming_up"


def test_a_far_future_timestamp_does_not_cause_history_reads_for_later_samples():
    driver = SourceDriver()
    driver.feed_samples(make_table(np.arange(10), volts=28))
    driver.send((900 * DAY, "volts", 28.0))
    driver.history.read = None
    driver.feed_samples(make_table(np.arange(10, 20), volts=28))
    assert driver.accepted_count == 21
