"""Replays `config/paper.yaml` on ESA Mission 1, and measures the effect of each open choice.

python -m benchmarks.paper_recipe CACHE_DIRECTORY [--days N] [--months N] [--detector SPEC]...

Each `--detector` is a variant of the preset that needs its own training. Its replay takes about
13 CPU minutes, and caches the episodes and every model's scores. The threshold variants are
derived from the cache in seconds. Delete the cache after changing the preset or the code.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import msgspec
import numpy as np

from benchmarks.measure import PUBLIC_DATA, report_measurement
from midwatch.backtest.archives import open_archive
from midwatch.backtest.metrics.intervals import merge_intervals
from midwatch.backtest.replay import ReplayJob, replay_source
from midwatch.backtest.variants import apply_detector_spec
from midwatch.daemon.settings.schema import Settings, load_settings
from midwatch.detectors.multivariate import autoencoder
from midwatch.detectors.protocol import Floats, Ints
from midwatch.detectors.thresholds.estimation import ScoreSeries
from midwatch.engine.models.schedule import ReplayOptions
from midwatch.engine.models.training import compute_threshold
from midwatch.engine.times import DAY, format_time

DATA_SET = PUBLIC_DATA / "esa_train"
JUDGE = PUBLIC_DATA.parent / "tools" / "judge.py"
PRESET = Path(__file__).parents[1] / "config" / "paper.yaml"
SOURCE, DETECTOR = "mission1", "lstm-autoencoder"
SCORED_FROM = int(np.datetime64("2000-02-01", "ns").astype(np.int64))  # As in scored.csv.
DEFAULT_VARIANTS = ["auto", f"{DETECTOR}:score=mean-square"]
START_MONTH_COUNT = 12  # The number of later starts that measure dependence on the first month.


@dataclass(frozen=True)
class Month:
    """One model's scores, without its error scale."""

    calibration: Floats  # In-sample, of the previous month.
    time: Ints
    score: Floats


def cache_replay(settings: Settings, day_count: int | None, path: Path) -> None:
    """Write the episodes of a replay to `path`.jsonl, and its scores to `path`.npz."""
    archive = open_archive(DATA_SET / "telemetry.parquet")
    end_time = day_count and archive.get_time_range(SOURCE).start + day_count * DAY
    job = ReplayJob(archive, SOURCE, settings, ReplayOptions(trace_scores=True), end_time)
    traces, arrays, scales, fit = [], {}, [], autoencoder.fit

    def fit_and_record(*arguments):
        result = fit(*arguments)
        arrays[f"calibration_{len(scales)}"] = result.calibration.astype(np.float32)
        scales.append(result.model.core.scale[0])
        print(f"fitted model {len(scales)}", end="\r", file=sys.stderr, flush=True)
        return result

    with patch.object(autoencoder, "fit", fit_and_record):
        result = replay_source(job, lambda fraction: None, traces.append)
    for key in ("time", "score", "threshold"):
        arrays[key] = np.concatenate([getattr(trace, key) for trace in traces])
    np.savez(f"{path}.npz", scales=scales, **arrays)
    Path(f"{path}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(result.episodes))
    report_measurement(f"replay with {result.swap_count} models", result.cpu_seconds, "CPU s")


def load_months(path: Path) -> list[Month]:
    with np.load(f"{path}.npz") as cache:
        starts = np.flatnonzero(np.diff(cache["threshold"])) + 1  # Each model has its own.
        times, scores = np.split(cache["time"], starts), np.split(cache["score"], starts)
        return [
            Month(cache[f"calibration_{index}"] * scale, times[index], scores[index] * scale)
            for index, scale in enumerate(cache["scales"][: len(times)])
        ]


def judge_episodes(path: Path, start: int, end: int) -> dict[str, float]:
    """Return the judge's figures for the episodes in `path`, between two timestamps."""
    start = max(start, SCORED_FROM)
    with TemporaryDirectory() as name:
        (Path(name) / "labels.csv").symlink_to(DATA_SET / "labels.csv")
        window = f"source,start,end\n{SOURCE},{format_time(start)},{format_time(end)}\n"
        (Path(name) / "scored.csv").write_text(window)
        return json.loads(subprocess.check_output([sys.executable, JUDGE, name, path]))


def judge_thresholds(months: list[Month], thresholds: Floats, within: int) -> dict[str, float]:
    """Group the rows above each month's threshold into episodes, and judge those."""
    times = np.concatenate(
        [month.time[month.score > level] for month, level in zip(months, thresholds, strict=True)]
    )
    episodes = [
        {"source": SOURCE, "detected_at": format_time(start), "end": format_time(end)}
        for start, end in merge_intervals(np.column_stack([times, times]), within).tolist()
    ]
    with TemporaryDirectory() as name:
        path = Path(name) / "episodes.jsonl"
        path.write_bytes(msgspec.json.Encoder().encode_lines(episodes))
        return judge_episodes(path, int(months[0].time[0]), int(months[-1].time[-1]))


def estimate_levels(settings: Settings, samples: list[Floats]) -> Floats:
    """Return the unsmoothed threshold of each of `samples`."""
    finite = (sample[np.isfinite(sample)] for sample in samples)
    series = (ScoreSeries(np.zeros(len(scores), np.int64), scores) for scores in finite)
    return np.array([compute_threshold(DETECTOR, [DETECTOR], settings, s).value for s in series])


def smooth_levels(settings: Settings, levels: Floats) -> Floats:
    rule, smoothed = settings.threshold, [levels[0]]
    for level in levels[1:]:
        change = rule.smoothing * (level / smoothed[-1] - 1)
        smoothed.append(smoothed[-1] * (1 + np.clip(change, -rule.clamp, rule.clamp)))
    return np.array(smoothed)


def report_figures(name: str, figures: dict[str, float]) -> None:
    counts = "{caught} of {events}, {false} false, precision {precision}".format(**figures)
    report_measurement(f"  {name:<46} {counts:<40}", figures["f05"], "F0.5")


def report_variants(settings: Settings, path: Path, month_count: int | None) -> None:
    months = load_months(path)[:month_count]
    start, end = int(months[0].time[0]), int(months[-1].time[-1])
    report_figures("the replay's episodes", judge_episodes(Path(f"{path}.jsonl"), start, end))
    in_sample = estimate_levels(settings, [month.calibration for month in months])
    live = estimate_levels(settings, [month.score for month in months])

    def compute_causal_levels(first: int) -> Floats:
        return np.append(in_sample[first], smooth_levels(settings, live[first:])[:-1])

    scales = np.array([np.nanquantile(month.calibration, 0.99) for month in months])
    scaled_live = np.append(in_sample[0] / scales[0], smooth_levels(settings, live / scales)[:-1])
    variants = {
        "previous month, out of sample": compute_causal_levels(0),
        "previous month, out of sample, unsmoothed": np.append(in_sample[0], live[:-1]),
        "previous month, out of sample, error scale": scales * scaled_live,
        "scored month (look-ahead)": smooth_levels(settings, live),
        "scored month (look-ahead), unsmoothed": live,
        "previous month, in sample": smooth_levels(settings, in_sample),
        "previous month, in sample, unsmoothed": in_sample,
        "previous month, in sample, error scale": scales
        * smooth_levels(settings, in_sample / scales),
    }
    for name, thresholds in variants.items():
        report_figures(name, judge_thresholds(months, thresholds, settings.group_within))
    for first in range(1, min(START_MONTH_COUNT, len(months))):
        for name, thresholds in {
            "out of sample": compute_causal_levels(first),
            "look-ahead": smooth_levels(settings, live[first:]),
        }.items():
            figures = judge_thresholds(months[first:], thresholds, settings.group_within)
            report_figures(f"{name}, starting {first} months later", figures)
    report_measurement("  median of live over in-sample level", np.median(live / in_sample), "x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("--days", type=int, help="Replay only this many days.")
    parser.add_argument("--months", type=int, help="Judge only this many scored months.")
    parser.add_argument("--detector", action="append")
    arguments = parser.parse_args()
    arguments.cache_directory.mkdir(parents=True, exist_ok=True)
    for spec in arguments.detector or DEFAULT_VARIANTS:
        print(spec)
        settings = apply_detector_spec(load_settings(PRESET), spec)
        path = arguments.cache_directory / f"{spec}-{arguments.days or 'all'}"
        if not Path(f"{path}.jsonl").exists():
            cache_replay(settings, arguments.days, path)
        report_variants(settings, path, arguments.months)


if __name__ == "__main__":
    main()
