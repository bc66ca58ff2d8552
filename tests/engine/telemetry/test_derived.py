import gc
import weakref

import numpy as np
import pytest

from midwatch.engine.settings.expressions import Expression
from midwatch.engine.telemetry.samples import INVALID, ON_CHANGE, PLAYBACK, STALE
from midwatch.engine.times import FOREVER, SECOND
from support.source_driver import DAY, START, SourceDriver, make_samples, make_table

WATTS = {"derived": "volts * amps", "limits": {"high": 100}}


def create_driver(**channels):
    return SourceDriver(detector="limits", channels={"watts": WATTS} | channels)


def read_channel(driver, name="watts"):
    return [
        ((int(block.time[index]) - START) // SECOND, float(block.value[index]))
        for block in driver.history.read(0, FOREVER)
        for index in range(len(block))
        if block.names[block.channel[index]] == name
    ]


def test_a_derived_channel_alarms_with_the_last_input_of_its_timestamp():
    driver = create_driver()
    assert not driver.send((0, "volts", 10), (0, "amps", 9)) + driver.send((1, "volts", 20))
    assert not driver.send((1, "amps", 4), (2, "amps", 6))
    (opened,) = driver.send((2, "volts", 20))
    assert opened.summary == "watts read 120, above its limit of 100."
    assert read_channel(driver) == [(0, 90), (1, 80), (2, 120)]


def test_whole_rows_equal_numpy_and_a_missing_input_gives_no_sample():
    volts, amps = np.random.default_rng(0).uniform(1, 9, (2, 50))
    amps[[7, 20, 21, 22]], volts[30] = np.nan, np.inf
    driver = create_driver(kilowatts={"derived": "watts / 1000 + 0 * amps"})
    driver.feed_samples(make_table(np.arange(50), volts=volts, amps=amps))
    expected = [(index, value) for index, value in enumerate(volts * amps) if np.isfinite(value)]
    assert read_channel(driver) == expected
    assert read_channel(driver, "kilowatts") == [(index, value / 1000) for index, value in expected]


@pytest.mark.parametrize("sample", [("ERROR",), (50, INVALID)])
def test_an_unusable_input_gives_no_sample(sample):
    driver = create_driver()
    driver.send((0, "volts", 9), (0, "amps", *sample), (1, "volts", 9), (2, "volts", 9))
    assert read_channel(driver) == []


def test_a_slower_input_is_used_until_its_next_sample_is_due():
    driver = create_driver()
    rows = [(second, "volts", 1) for second in range(20)] + [(0, "amps", 2), (4, "amps", 3)]
    driver.send(*sorted(rows))
    assert read_channel(driver) == [(second, 2 + second // 4) for second in range(8)]


def test_inputs_sent_on_change_are_used_until_a_stale_notice():
    driver = create_driver()
    driver.send((0, "volts", 10, ON_CHANGE), (0, "amps", 1, ON_CHANGE))
    driver.now += DAY * SECOND
    assert not driver.send((DAY, "amps", 11, ON_CHANGE))
    assert [message.value for message in driver.advance_wall_clock(1)] == [110]
    driver.send((DAY + 1, "volts", np.nan, ON_CHANGE | STALE), (DAY + 2, "amps", 1, ON_CHANGE))
    driver.advance_wall_clock(1)
    assert driver.get_channel_status("watts").coverage == "stale"


def test_a_dump_and_live_samples_do_not_mix():
    driver = create_driver(amps={"on_change": True})
    driver.send((9000, "volts", 10), (9000, "amps", 1), (0, "volts", 50, PLAYBACK))
    driver.send((9001, "volts", 20), (0, "amps", 3, PLAYBACK), (9002, "volts", 30))
    driver.finish_input()
    assert read_channel(driver) == [(0, 150), (9000, 10), (9001, 20), (9002, 30)]
    assert [(episode.playback, episode.value) for episode in driver.episodes] == [(True, 150)]


def test_a_stray_timestamp_does_not_stop_a_derived_channel():
    driver = create_driver()
    driver.send(
        *((second, name, 1) for second in (0, 1, 2, 999 * DAY) for name in ("volts", "amps"))
    )
    driver.feed_samples(make_table(np.arange(3, 700), volts=2, amps=3))
    assert read_channel(driver)[3:-1] == [(second, 6) for second in range(3, 700)]


def test_block_size_restarts_and_a_replay_of_the_history_give_the_same_samples():
    random = np.random.default_rng(1)
    rows = [
        (second, name, random.uniform(1, 9))
        for second in range(120)
        for name, interval in random.permutation([("volts", 1), ("amps", 3), ("other", 2)]).tolist()
        if second % int(interval) == 0 and random.random() < 0.9
    ]

    def run_blocks(samples, block_size):
        driver = create_driver()
        for start in range(0, len(samples), block_size):
            driver.feed_samples(samples[start : start + block_size])
            if start % 20 == 19:
                driver.restart_source()
        driver.finish_input()
        return driver

    whole = run_blocks(make_samples(*rows), len(rows))
    assert len(expected := read_channel(whole)) > 80
    assert read_channel(run_blocks(make_samples(*rows), 1)) == expected
    (history,) = whole.history.read(0, FOREVER)
    assert read_channel(run_blocks(history, 7)) == expected


def test_channels_of_one_form_keep_their_own_inputs():
    expressions = {"p": "a - b", "q": "b - a", "r": "p - a", "s": "c - a", "t": "a - a"}
    driver = SourceDriver(channels={name: {"derived": text} for name, text in expressions.items()})
    driver.feed_samples(make_samples((0, "a", 1), (0, "b", 10), (0, "c", 100)))
    values = {name: read_channel(driver, name)[0][1] for name in expressions}
    assert values == {"p": -9, "q": 9, "r": -10, "s": 99, "t": 0}


def test_evaluation_frees_its_arrays_without_the_garbage_collector(monkeypatch, request):
    """A replay rarely collects, so a reference cycle would retain the arrays of every block."""
    references, evaluate_arrays = [], Expression.evaluate_arrays

    def record_result(expression, values):
        references.append(weakref.ref(result := evaluate_arrays(expression, values)))
        return result

    monkeypatch.setattr(Expression, "evaluate_arrays", record_result)
    gc.disable()
    request.addfinalizer(gc.enable)
    create_driver().send((0, "volts", 28), (0, "amps", 2))
    assert [reference() for reference in references] == [None]
