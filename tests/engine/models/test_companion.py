import numpy as np

from midwatch.engine.models.companion import compute_score_divisors
from midwatch.engine.times import HOUR
from support.source_driver import DAY, SourceDriver, make_table, mask_interval, to_iso_time

TIME = np.arange(60 * 24) * HOUR


def scale_scores(total):
    return total / compute_score_divisors(TIME, total, {})


def test_drift_is_removed_and_a_sudden_rise_is_kept():
    total = np.geomspace(1, 100, len(TIME))
    total[1000] *= 5
    scaled = scale_scores(total)
    assert np.flatnonzero(scaled > 2).tolist() == [1000]
    assert scaled[1000] > 7


def test_low_scores_are_unchanged():
    total = np.random.default_rng(0).random(len(TIME))
    np.testing.assert_array_equal(scale_scores(total), total)


def test_a_huge_peak_raises_the_divisor_at_most_threefold():
    total = np.ones(len(TIME))
    total[100] = 1e9
    assert compute_score_divisors(TIME, total, {}).max() == 3


def test_divisors_do_not_depend_on_the_block_size():
    generator, state = np.random.default_rng(1), {}
    total = np.where(generator.random(len(TIME)) < 0.3, np.nan, generator.pareto(1, len(TIME)))
    parts = [
        compute_score_divisors(TIME[start : start + 7], total[start : start + 7], state)
        for start in range(0, len(TIME), 7)
    ]
    np.testing.assert_array_equal(np.concatenate(parts), compute_score_divisors(TIME, total, {}))


def test_auto_reports_a_broken_relation_inside_both_ranges_within_an_orbit():
    seconds, onset = np.arange(0, 5 * DAY, 120), 70 * 5700
    is_sunlit = seconds % 5700 >= 1900
    is_faulty = mask_interval(seconds, onset, 5700)
    noise = np.random.default_rng(0).normal(0, 0.02, (3, len(seconds)))
    driver = SourceDriver()
    driver.feed_samples(
        make_table(
            seconds,
            array_amps=6 * is_sunlit + noise[0],
            charge_amps=3 * is_sunlit + noise[1],
            payload_amps=np.where(is_sunlit | is_faulty, 1.5, 0.3) + noise[2],
        )
    )
    (episode,) = driver.episodes
    assert (episode.channel, episode.detector != "novelty") == ("payload_amps", True)
    assert to_iso_time(onset) <= episode.detected_at < to_iso_time(onset + 1900)
