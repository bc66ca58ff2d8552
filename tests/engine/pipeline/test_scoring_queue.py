"""The scoring queue keeps a source's state bounded and its detectors running."""

from unittest.mock import patch

import numpy as np
import pytest

from midwatch.engine.episodes import registry
from midwatch.engine.pipeline.scoring_pipeline import ScoringPipeline
from support.source_driver import HOUR, SourceDriver, make_table


def test_closed_episodes_are_pruned_when_every_batch_is_deferred(monkeypatch):
    monkeypatch.setattr(registry, "_MIN_CLOSED_EPISODES", 2)
    monkeypatch.setattr(registry, "_MAX_CLOSED_EPISODES", 2)
    driver = SourceDriver(channels={"volts": {"limits": {"low": 24}}}, group_within="5m")
    for hour in range(6):
        seconds = hour * HOUR + np.arange(60) * 60
        driver.source.pause_scoring()
        driver.feed_samples(make_table(seconds, volts=np.where(seconds % HOUR, 28, 19)))
        driver.source.resume_scoring()
        driver.collect_messages()
    episode_ids = [message.episode_id for message in driver.messages if message.state == "closed"]
    assert list(map(driver.source.has_episode, episode_ids)) == [False] * 4 + [True] * 2


@pytest.mark.parametrize("is_paused", [False, True])
def test_an_exception_in_scoring_skips_only_its_batch(is_paused):
    driver, scored_values = SourceDriver(), []

    def score_live(pipeline, batch):
        if batch.value[0] == 1:
            raise ArithmeticError
        scored_values.append(batch.value[0])

    def send_batches(values):
        for value in values:
            driver.feed_samples(make_table(value * HOUR + np.arange(60) * 60, volts=value))

    with patch.object(ScoringPipeline, "score_live", score_live):
        if is_paused:
            driver.source.pause_scoring()
            send_batches([0, 1, 2])
            with pytest.raises(ArithmeticError):
                driver.source.resume_scoring()
        else:
            with pytest.raises(ArithmeticError):
                send_batches([0, 1])
            send_batches([2])
        send_batches([3])
    assert scored_values == [0, 2, 3]
    assert (driver.source.is_waiting, driver.source.backlog) == (False, 0)
