"""The Telemanom model: forecasts, smoothed errors, and scores relative to a dynamic threshold."""

from dataclasses import dataclass, replace

import numpy as np

from midwatch.detectors.common.channelwise import MonitoredColumns, get_calibration_scores
from midwatch.detectors.common.windows import slide_windows
from midwatch.detectors.protocol import (
    Arrays,
    FitResult,
    Float32Array,
    Floats,
    Layout,
    Rows,
    Scores,
)
from midwatch.detectors.univariate.learned_limits import learn_range
from midwatch.detectors.univariate.telemanom.forecast import Networks
from midwatch.detectors.univariate.telemanom.inputs import MAX_INPUT, SharedInputs
from midwatch.detectors.univariate.telemanom.options import TelemanomOptions
from midwatch.detectors.univariate.telemanom.threshold import (
    compute_dynamic_thresholds,
    smooth_errors,
)
lazy from midwatch.detectors.univariate.telemanom.training import train_forecaster

FLOOR = 1.0
# Values are clipped to this many half ranges, or one outlier would dominate the smoothing for days.
MAX_SCALED_VALUE = 100
# The newest fraction of a channel's rows is held out, so that its errors are out of sample.
HELD_OUT_FRACTION = 0.2


@dataclass(frozen=True)
class Telemanom:
    options: TelemanomOptions
    columns: MonitoredColumns
    midpoint: Floats
    half_range: Floats  # Of the training range. Forecasts and errors are in this unit.
    inputs: SharedInputs
    networks: Networks
    # The initial state of scoring: the mean training error, and the newest smoothed errors.
    mean_error: Floats
    initial_errors: Floats

    def score(self, rows: Rows, state: Arrays) -> Scores:
        forecast, errors = self.compute_forecast(rows, state)
        return self.score_errors(rows, forecast, errors, state)

    def scale_values(self, rows: Rows, state: Arrays) -> tuple[Floats, Float32Array]:
        """Return each row's scaled values, and those of the previous row."""
        values = ((self.columns.read_numeric(rows) - self.midpoint) / self.half_range).clip(
            -MAX_SCALED_VALUE, MAX_SCALED_VALUE
        )
        previous = slide_windows(values, rows.after_gap, 2, state).values[:-1]
        previous = previous.clip(-MAX_INPUT, MAX_INPUT).astype(np.float32)
        previous[rows.after_gap] = np.nan
        return values, previous

    def compute_forecast(self, rows: Rows, state: Arrays) -> tuple[Floats, Floats]:
        """Return the forecasts and their absolute errors."""
        values, previous = self.scale_values(rows, state)
        forecast = self.networks.predict(previous, self.inputs.encode(rows), state)
        return forecast, np.abs(values - forecast)

    def score_errors(self, rows: Rows, forecast: Floats, errors: Floats, state: Arrays) -> Scores:
        smoothed = smooth_errors(errors, rows.after_gap, self.mean_error, self.options.span, state)
        threshold = compute_dynamic_thresholds(smoothed, self.initial_errors, self.options, state)
        expected, half_width = (
            self.midpoint + forecast * self.half_range,
            threshold * self.half_range,
        )
        return self.columns.combine_scores(
            rows, FLOOR, smoothed / threshold, (expected - half_width, expected + half_width)
        )

    def save(self) -> Arrays:
        learned: Arrays = {
            "midpoint": self.midpoint,
            "half_range": self.half_range,
            "lower": self.networks.lower,
            "upper": self.networks.upper,
            "head": self.networks.head,
            "mean_error": self.mean_error,
            "initial_errors": self.initial_errors,
        }
        return self.columns.save() | self.inputs.save() | learned


def fit(rows: Rows, layout: Layout, options: TelemanomOptions) -> FitResult:
    columns = MonitoredColumns.fit(rows, layout, min_values=2 * options.buffer)
    midpoint, half_range = learn_range(columns.read_numeric(rows))
    inputs = SharedInputs.fit(rows, layout)
    channel_count = len(columns.numeric_columns)
    networks = Networks.create_zeroed(channel_count, len(inputs.column), options.hidden)
    model = Telemanom(
        options,
        columns,
        midpoint,
        half_range,
        inputs,
        networks,
        np.zeros(channel_count),
        np.empty((0, channel_count)),
    )
    values, previous = model.scale_values(rows, {})
    shared = inputs.encode(rows)
    for channel, (target, previous_values) in enumerate(zip(values.T, previous.T, strict=True)):
        usable = np.flatnonzero(~np.isnan(target + previous_values))
        training_rows = usable[: int(len(usable) * (1 - HELD_OUT_FRACTION))]
        # A zeroed network forecasts the midpoint of the range, which is correct for a constant.
        if target[training_rows].any():
            network_inputs = np.column_stack([np.nan_to_num(previous_values), shared])
            networks.set_weights(
                channel,
                train_forecaster(network_inputs, target, training_rows, rows.after_gap, options),
            )

    forecast, errors = model.compute_forecast(rows, {})
    mean_error = np.nansum(errors, axis=0) / np.maximum(np.isfinite(errors).sum(axis=0), 1)
    smoothed = smooth_errors(errors, rows.after_gap, mean_error, options.span, {})
    model = replace(
        model, mean_error=mean_error, initial_errors=_take_last_errors(smoothed, options.errors)
    )
    return FitResult(
        model,
        get_calibration_scores(model.score_errors(rows, forecast, errors, {}), options.buffer),
    )


def load(saved: Arrays, layout: Layout, options: TelemanomOptions) -> Telemanom:
    return Telemanom(
        options,
        MonitoredColumns.load(saved),
        saved["midpoint"],
        saved["half_range"],
        SharedInputs.load(saved),
        Networks(saved["lower"], saved["upper"], saved["head"]),
        saved["mean_error"],
        saved["initial_errors"],
    )


def _take_last_errors(errors: Floats, count: int) -> Floats:
    """Return each column's last `count` non-NaN errors, left-padded with NaN if it has fewer."""
    row_indices = np.argsort(~np.isnan(errors), axis=0, kind="stable")[-count:]
    return np.take_along_axis(errors, row_indices, axis=0)
