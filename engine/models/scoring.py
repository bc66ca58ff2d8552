"""Scores rows with a source's online detectors and the fitted groups of its active bundle."""

from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np

from midwatch.detectors.common.threads import Task
from midwatch.detectors.common.windows import count_rows_since_gap
from midwatch.detectors.protocol import Arrays, Bools, Floats, Ints, Layout, Model, Rows, Scores
from midwatch.detectors.registry import get_detector, get_online_detector
from midwatch.engine.models.auto_detector import (
    is_companion,
    list_configured_detectors,
    resolve_online_detector,
)
from midwatch.engine.models.bundle import Bundle
from midwatch.engine.models.companion import compute_score_divisors
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.channels import Channels


class ScoringState(msgspec.Struct):
    online: dict[str, Arrays] = {}  # By detector.
    fitted: list[Arrays] = []  # In the order of the bundle's groups.
    stride_counters: Arrays = {}  # Rows since the last gap, by stride.
    companion: Arrays = {}  # Kept when a new model is activated.

    def copy(self) -> ScoringState:
        """Copy the detector state. The stride counters restart, as after a gap."""

        def copy_arrays(arrays: Arrays) -> Arrays:
            return {name: array.copy() for name, array in arrays.items()}

        online = {name: copy_arrays(arrays) for name, arrays in self.online.items()}
        fitted = [copy_arrays(arrays) for arrays in self.fitted]
        return ScoringState(online, fitted, companion=copy_arrays(self.companion))


@dataclass(frozen=True)
class ModelScores:
    """One model's scores for a block of rows."""

    detector: str
    columns: Ints
    stride: int
    total: Floats  # For each row of the block.
    scores: Scores  # For the rows in `row_indices`.
    row_indices: Ints | None = None  # The rows that the model scored, or None for all.


@dataclass(frozen=True)
class SubsampledRows:
    rows: Rows
    indices: Ints | None  # In the original block, or None if all rows were kept.


@dataclass(frozen=True)
class _GroupModel:
    detector: str
    columns: Ints
    stride: int
    model: Model


@dataclass(frozen=True)
class _OnlineModel:
    layout: Layout
    model: Model
    column_mask: Bools


def list_online_detectors(settings: EngineSettings) -> list[str]:
    names = (
        resolve_online_detector(name, settings) for name in list_configured_detectors(settings)
    )
    return sorted(set(filter(None, names)))


def subsample_rows(rows: Rows, stride: int, counters: Arrays) -> SubsampledRows:
    """Select every `stride`-th row since the last gap, and update `counters`."""
    if stride == 1:
        return SubsampledRows(rows, None)
    rows_since_gap = count_rows_since_gap(rows.after_gap, counters, str(stride))
    indices = np.flatnonzero((rows_since_gap - 1) % stride == 0)
    selected = rows[indices]
    return SubsampledRows(replace(selected, fresh=~np.isnan(selected.values)), indices)


class Scorers:
    """The loaded models. All streams share them, and each passes its own `ScoringState`."""

    def __init__(self, settings: EngineSettings, channels: Channels) -> None:
        self._settings = settings
        self._channels = channels
        self._online_models: dict[str, _OnlineModel] = {}
        self._groups: list[_GroupModel] = []
        self.online_detectors = list_online_detectors(settings)
        self.bundle: Bundle | None = None

    @property
    def warmup_rows(self) -> int:
        """The number of grid rows that the fitted models need before their scores are valid."""
        return max(
            (get_detector(group.detector).WARMUP_ROWS * group.stride for group in self._groups),
            default=0,
        )

    def load_bundle(self, bundle: Bundle) -> None:
        groups = []
        for info, fitted in zip(bundle.manifest.groups, bundle.fitted_groups, strict=True):
            detector = get_detector(info.detector)
            step = bundle.manifest.step * info.stride
            layout = Layout(step, np.array(fitted.kinds, np.int8), np.array(fitted.monitored))
            options = detector.OPTIONS.model_validate_json(fitted.options)
            model = detector.load(fitted.arrays, layout, options)
            groups.append(_GroupModel(info.detector, np.array(fitted.columns), info.stride, model))
        self._groups, self.bundle = groups, bundle

    def score_rows(self, rows: Rows, step: int, state: ScoringState) -> list[ModelScores]:
        """Return the results of the online detectors, and then those of the fitted groups."""
        if not self._groups:
            return self.score_online(rows, step, state) + self.scale_companions(rows, [], state)
        online_task = Task(partial(self.score_online, rows, step, state))
        fitted_results = self.scale_companions(rows, self.score_fitted(rows, state), state)
        return online_task.get_result() + fitted_results

    def score_online(self, rows: Rows, step: int, state: ScoringState) -> list[ModelScores]:
        results = []
        for name in self.online_detectors:
            online = self._get_online_model(name, step, rows.values.shape[1])
            inputs, mask = rows, online.column_mask
            if not mask.all():
                values = np.where(mask, rows.values, np.nan)
                inputs = replace(rows, values=values, fresh=rows.fresh & mask)
            scores = online.model.score(inputs, state.online.setdefault(name, {}))
            results.append(ModelScores(name, np.arange(len(mask)), 1, scores.total, scores))
        return results

    def score_fitted(self, rows: Rows, state: ScoringState) -> list[ModelScores]:
        state.fitted += [{} for _ in self._groups[len(state.fitted) :]]
        inputs_by_stride = {
            stride: subsample_rows(rows, stride, state.stride_counters)
            for stride in {group.stride for group in self._groups}
        }
        results = []
        for group, group_state in zip(self._groups, state.fitted, strict=True):
            inputs = inputs_by_stride[group.stride]
            if not len(inputs.rows):
                continue
            scores = group.model.score(inputs.rows.select_columns(group.columns), group_state)
            total, indices = scores.total, inputs.indices
            if indices is not None:
                total = np.full(len(rows), np.nan)
                total[indices] = scores.total
            results.append(
                ModelScores(group.detector, group.columns, group.stride, total, scores, indices)
            )
        return results

    def scale_companions(
        self, rows: Rows, results: list[ModelScores], state: ScoringState
    ) -> list[ModelScores]:
        """Return the fitted `results`, with each companion's total scaled by its recent peaks."""
        companions = {
            result.detector for result in results if is_companion(result.detector, self._settings)
        }
        if not companions and not state.companion:
            return results
        total = np.full(len(rows), np.nan)
        for result in results:
            total = np.fmax(total, result.total) if result.detector in companions else total
        divisors = compute_score_divisors(rows.time, total, state.companion)
        return [
            replace(result, total=result.total / divisors)
            if result.detector in companions
            else result
            for result in results
        ]

    def get_watched_columns(self, state: ScoringState) -> dict[str, Bools]:
        """Return a mask for each detector of the columns that it is ready to alarm on."""
        column_count = len(self._channels)
        masks: dict[str, Bools] = {}
        for name in self.online_detectors:
            warm = get_online_detector(name).get_warm_columns(state.online.get(name, {}))
            masks[name] = np.pad(warm, (0, column_count - len(warm))).astype(bool)
            masks[name] &= self._get_column_mask(name)
        for group in self._groups:
            masks.setdefault(group.detector, np.zeros(column_count, bool))[group.columns] = True
        return {name: mask & self._channels.traits["monitored"] for name, mask in masks.items()}

    def estimate_warmup_left(self, state: ScoringState, step: int, default: float) -> Floats:
        """Return nanoseconds by column: `default` without an online detector, NaN if unknown."""
        estimates = np.full(len(self._channels), default, np.float64)
        for name in self.online_detectors:
            left = get_online_detector(name).estimate_warmup_left(state.online.get(name, {}), step)
            left = np.pad(left, (0, len(estimates) - len(left)), constant_values=np.nan)
            mask = np.ones(len(estimates), bool)
            if online_model := self._online_models.get(name):
                mask[: len(online_model.column_mask)] = online_model.column_mask
            estimates = np.where(mask, left, estimates)
        return estimates

    def _get_column_mask(self, name: str) -> Bools:
        """Return the columns that the online detector `name` reads: its own, and all inputs."""
        settings, traits = self._settings, self._channels.traits
        is_assigned = {
            group_name: resolve_online_detector(group.detector, settings) == name
            for group_name, group in settings.groups.items()
        }
        default = resolve_online_detector(settings.detector, settings) == name
        assigned = np.full(len(self._channels), default)
        if is_assigned:  # Every status request comes here, so avoid the loop if possible.
            group_names = map(settings.build_group_resolver(), self._channels.names)
            assigned[:] = [is_assigned.get(group or "", default) for group in group_names]
        return np.asarray((assigned | ~traits["monitored"]) & ~traits["excluded"])

    def _get_online_model(self, name: str, step: int, column_count: int) -> _OnlineModel:
        cached = self._online_models.get(name)
        if cached is None or (cached.layout.step, len(cached.layout)) != (step, column_count):
            mask = self._get_column_mask(name)[:column_count]
            layout = self._channels.get_layout(step, column_count)
            layout = replace(layout, monitored=layout.monitored & mask)
            model = get_detector(name).load({}, layout, self._settings.get_detector_options(name))
            cached = self._online_models[name] = _OnlineModel(layout, model, mask)
        return cached
