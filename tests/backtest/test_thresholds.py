"""The threshold sweep, and the thresholds that `evaluate` recommends."""

import numpy as np
import pandas as pd
import pytest

from midwatch.backtest.archives import ReadOptions, open_archive
from midwatch.backtest.episodes import merge_alarms
from midwatch.backtest.evaluation import replay_and_sweep
from midwatch.backtest.metrics.detection_counts import DetectionCounts
from midwatch.backtest.plan import EvaluationPlan, PlanOptions
from midwatch.backtest.replay import replay_source
from midwatch.backtest.threshold_choice import choose_next_scale, recommend_scale
from midwatch.backtest.variants import apply_detector_spec
from midwatch.engine.settings.schema import EngineSettings
from support.labelled_archive import START, run_evaluate, write_labelled_archive


def assert_sweep_equals_replays(archive, detector, scales):
    plan = EvaluationPlan(archive, None, PlanOptions(split="30%"))

    def build_job(scale):
        settings = apply_detector_spec(EngineSettings(), f"{detector}:threshold.scale={scale}")
        return plan.build_job(plan.sources[0], settings)

    sweep = replay_and_sweep(build_job(1), lambda fraction: None).alarms_by_scale
    for scale in scales:
        expected = merge_alarms(replay_source(build_job(scale), lambda fraction: None).episodes)
        assert len(expected)
        np.testing.assert_array_equal(sweep[scale][:, 0], expected[:, 0])
        assert (sweep[scale][:, 1] == expected[:, 1]).mean() > 0.8
    return sweep


def test_sweep_continues_an_episode_across_passes(tmp_path):
    time = pd.date_range(START, periods=40 * 1440, freq="min")
    time = time[(time.hour % 12 == 0) & (time.minute < 20)]
    day = (time - START).days
    volts = np.sin(np.arange(len(time))) + 9 * (day >= 15) * (day < 18) + 2 * (day == 32)
    pd.DataFrame({"time": time, "volts": volts}).to_parquet(tmp_path / "passes.parquet")
    sweep = assert_sweep_equals_replays(
        open_archive(tmp_path / "passes.parquet"), "limits", (1.41, 4)
    )
    assert [len(sweep[scale]) for scale in (1.41, 4)] == [2, 1]


def test_sweep_equals_replay_on_a_real_cubesat(public_data):
    archive = open_archive(public_data / "exports" / "enso", ReadOptions(channel=("*Batt*",)))
    assert_sweep_equals_replays(archive, "novelty", (0.5,))


def test_sweep_groups_by_the_settings_of_the_source(archive_arguments, tmp_path):
    (config := tmp_path / "site.yaml").write_text("sources: {K7: {group_within: 10d}}")
    arguments = (archive_arguments[0], "--source=K7", "-c", config, "--detector=limits")
    row = run_evaluate(tmp_path, *arguments)["rows"]["limits"]
    counts = {point["scale"]: point["episodes"] for point in row["sweep"]}
    assert counts[1.19] == counts[1] == 1


def test_sweep_omits_thresholds_that_are_always_exceeded(archive_arguments, tmp_path):
    row = run_evaluate(tmp_path, *archive_arguments, "--detector=limits")["rows"]["limits"]
    assert [point["scale"] for point in row["sweep"][:2]] == [0.841, 1]


def test_recommended_threshold_is_replayed_and_not_the_estimate(tmp_path):
    """At a higher threshold the false alarms are trained on, which widens the limits."""
    excursions = [("K7", day, "amps", 2, None) for day in (2, 3, 5, 6, 8)]
    excursions += [("K7", day, "amps", 2.6, "anomaly") for day in (12, 17)]
    arguments = write_labelled_archive(tmp_path, excursions)
    spec = "limits:threshold.scale=1.1"
    summary = run_evaluate(tmp_path, *arguments, f"--detector={spec}", "--threshold-replays", 2)
    row = summary["rows"][spec]
    replayed = row["replayed_thresholds"][0]
    [estimate] = [point for point in row["sweep"] if point["scale"] == replayed["scale"]]
    assert (estimate["caught"], replayed["caught"]) == (2, 0)
    assert row["recommended_threshold"] == {"scale": 1, "setting": 1.1, **row["figures"]}


@pytest.mark.parametrize("is_real", [False, True])
def test_recommended_setting_gives_the_reported_metrics(
    archive_arguments, tmp_path, request, is_real
):
    arguments, spec = archive_arguments, "limits:threshold.scale=1.1"
    if is_real:
        directory = request.getfixturevalue("public_data") / "asd"
        arguments = (directory / "telemetry.parquet", "--labels", directory / "labels.csv")
        arguments, spec = (*arguments, "--source=omi-1", "--source=omi-2"), "zscore"
    summary = run_evaluate(
        tmp_path, *arguments, f"--detector={spec}", "--no-baseline", "--threshold-replays", 2
    )
    recommended = summary["rows"][spec]["recommended_threshold"]
    scale, setting = recommended.pop("scale"), recommended.pop("setting")
    assert is_real or (setting > scale > 1 and recommended["false"] == 0)
    spec = f"{spec.partition(':')[0]}:threshold.scale={setting}"
    rerun = run_evaluate(tmp_path, *arguments, f"--detector={spec}", "--no-baseline")
    assert rerun["rows"][spec]["figures"] == recommended


def make_counts(caught, false):
    return DetectionCounts(event_count=11, delays=(0,) * caught, false_count=false)


def test_a_nearly_blind_threshold_is_not_recommended_despite_its_f05():
    replayed = {1: make_counts(8, 13), 1.19: make_counts(2, 1)}
    assert replayed[1.19].f05 > replayed[1].f05 + 0.01
    assert recommend_scale(replayed) == 1


def test_after_an_overestimate_the_next_scale_is_at_most_half_as_far():
    false_counts = {1: 20, 1.41: 12, 2: 6, 2.83: 2, 4: 0}
    sweep = {scale: make_counts(8, false) for scale, false in false_counts.items()}
    assert choose_next_scale(sweep, {1: sweep[1]}) == 4
    assert choose_next_scale(sweep, {1: sweep[1], 4: sweep[4]}) is None
    assert choose_next_scale(sweep, {1: sweep[1], 4: make_counts(1, 0)}) == 2
