import numpy as np
import pytest

from midwatch.engine.times import SECOND
from support.source_driver import SourceDriver, make_orbit_signal, make_table


@pytest.mark.parametrize(
    ("interval", "settings"),
    [(10, {"detector": "novelty"}), (300, {"detector": "novelty"}), (300, {"detector": "zscore"})],
)
def test_the_warm_up_ends_about_when_the_status_predicts(interval, settings):
    driver = SourceDriver(channels={"volts": {"limits": {"low": 24}}}, **settings)

    def feed_interval(start, end):
        seconds = np.arange(start // interval, end // interval) * interval
        driver.feed_samples(make_table(seconds, volts=make_orbit_signal(seconds), temp=seconds % 7))
        return driver.source.get_status()

    start = 60 * interval
    status = feed_interval(0, start)
    assert (status.coverage["warming_up"], status.limit_checked["warming_up"]) == (2, 1)
    early, late = (start + factor * status.warmup_left / SECOND for factor in (0.9, 1.2))
    assert feed_interval(start, early).coverage["watched"] == 0
    status = feed_interval(early, late)
    assert (status.coverage["watched"], status.warmup_left) == (2, None)
