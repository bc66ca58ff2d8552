"""The samples that the report keeps."""

import numpy as np
import pandas as pd

from midwatch.backtest import score_curves
from midwatch.backtest.archives import open_archive
from midwatch.backtest.report.excerpts import ExcerptJob, read_excerpts
from midwatch.engine.pipeline.scoring_pipeline import ScoreTrace
from midwatch.engine.times import DAY, MINUTE, SECOND


def test_downsampling_keeps_spikes_gaps_and_all_samples_near_a_case(tmp_path):
    index = np.arange(100_000)
    time = 20_000 * DAY + index // 10 * (DAY // 4) + index % 10 * 30 * SECOND  # Passes of ten.
    value = np.random.default_rng(0).normal(size=len(time))
    value[[12_345, 90_001]] = 50, -50
    table = pd.DataFrame({"time": pd.to_datetime(time, utc=True), "volts": value})
    table.to_parquet(tmp_path / "passes.parquet", index=False)
    archive = open_archive(tmp_path / "passes.parquet")
    job = ExcerptJob(archive, archive.sources[0], {"volts": time[None, [43_210, 43_215]]}, 1000)

    excerpt = read_excerpts(job, lambda fraction: None)["volts"]

    kept = excerpt.points.sample_index
    assert len(kept) < 1200
    assert {12_345, 90_001, *range(43_000, 43_400)} <= set(kept.tolist())
    np.testing.assert_array_equal(excerpt.points.time, time[kept])
    np.testing.assert_array_equal(excerpt.value, value[kept])
    np.testing.assert_array_equal(excerpt.points.segment, kept // 10)


def test_score_recorder_keeps_the_peak_in_bounded_memory(monkeypatch):
    time = np.arange(1_000_000) * MINUTE
    score = np.random.default_rng(0).normal(size=len(time))
    score[123_456] = 50
    monkeypatch.setattr(score_curves, "_MAX_RECORDED_ROWS", 1000)
    recorder = score_curves.ScoreRecorder()
    for rows in np.split(np.arange(len(time)), 100):
        recorder.add_trace(ScoreTrace("limits", time[rows], score[rows], np.ones(len(rows))))
    curve = recorder.build_curve([], len(time))
    assert len(curve.score) <= 1000
    assert (curve.points.time[curve.score.argmax()], curve.score.max()) == (time[123_456], 50)
    assert not curve.points.segment.any()
