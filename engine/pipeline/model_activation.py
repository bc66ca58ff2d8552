"""Decides which bundle and thresholds a source uses, and keeps the scores behind the thresholds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b

import msgspec
import numpy as np

from midwatch.detectors.protocol import Floats, Ints
from midwatch.detectors.thresholds.estimation import Threshold
from midwatch.engine.errors import InputError
from midwatch.engine.models.bundle import Bundle
from midwatch.engine.models.schedule import ScoreHistory
from midwatch.engine.models.scoring import Scorers
from midwatch.engine.models.training import MIN_THRESHOLD, compute_threshold
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.settings.resolver import ImportedLayer
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.channels import Channels

type _Roles = tuple[tuple[str, tuple[object, ...]], ...]  # Each with the key of its entry.


class ActiveModelState(msgspec.Struct):
    score_histories: dict[str, ScoreHistory] = {}  # By detector.
    thresholds: dict[str, Threshold] = {}  # By detector, before `threshold.scale`.
    model_id: str | None = None
    pinned: bool = False
    # The configuration that this state was learned under, for `reconcile_settings`.
    settings_digest: str = ""
    online_options: dict[str, str] = {}  # JSON, by detector.
    channel_kinds: list[int] = []


@dataclass(frozen=True)
class ModelActivation:
    """The decision to score with `bundle` from `timestamp` on."""

    bundle: Bundle
    timestamp: int | None  # None if the live grid has no sample yet.


@dataclass(frozen=True)
class SettingsChange:
    """The effect of the current settings on restored state."""

    invalidated_detectors: list[str]  # Online detectors whose state must be discarded.
    requires_fit: bool


@dataclass(frozen=True)
class ModelSummary:
    """The properties of the active model that a training job depends on."""

    fitted_detectors: list[str]
    thresholds: Mapping[str, Threshold]
    score_histories: Mapping[str, ScoreHistory]


class ActiveModel:
    def __init__(
        self,
        source: str,
        settings: EngineSettings,
        channels: Channels,
        scorers: Scorers,
        state: ActiveModelState,
    ) -> None:
        self._source = source
        self._settings = settings
        self._channels = channels
        self._scorers = scorers
        self._state = state
        self._scaled_thresholds = self._scale_thresholds()

    @property
    def model_id(self) -> str | None:
        return self._state.model_id

    @property
    def bundle(self) -> Bundle | None:
        return self._scorers.bundle

    @property
    def is_pinned(self) -> bool:
        return self._state.pinned

    @property
    def thresholds(self) -> Mapping[str, float]:
        """Each detector's effective threshold, with `threshold.scale` applied."""
        return self._scaled_thresholds

    def get_summary(self) -> ModelSummary:
        groups = self.bundle.manifest.groups if self.bundle else []
        return ModelSummary(
            fitted_detectors=sorted({group.detector for group in groups}),
            thresholds=self._state.thresholds,
            score_histories=self._state.score_histories,
        )

    def record_scores(self, timestamps: Ints, totals: Mapping[str, Floats]) -> None:
        for name, total in totals.items():
            self._state.score_histories.setdefault(name, ScoreHistory()).add(timestamps, total)

    def shift_score_histories(self, timestamp: int) -> None:
        for history in self._state.score_histories.values():
            history.shift_to(timestamp)

    def offer_bundle(self, bundle: Bundle, timestamp: int) -> ModelActivation | None:
        """Decide whether a newly fitted `bundle` replaces the active one at `timestamp`.

        If it does not, its thresholds for online detectors still apply: they need no model.
        """
        if bundle.manifest.promoted and not self.is_pinned:
            return ModelActivation(bundle, timestamp)
        thresholds, online = bundle.manifest.thresholds, self._scorers.online_detectors
        self._update_thresholds({name: thresholds[name] for name in thresholds if name in online})
        return None

    def pin_bundle(self, bundle: Bundle, timestamp: int | None) -> ModelActivation | None:
        """Pin `bundle`. Return None if it is already active."""
        manifest = bundle.manifest
        if manifest.source != self._source or not self._channels.adopt_columns(bundle.columns):
            raise InputError(
                f"model {manifest.model_id} was fitted to other channels than {self._source}'s"
            )
        self._state.pinned = True
        return None if manifest.model_id == self.model_id else ModelActivation(bundle, timestamp)

    def unpin_bundle(self) -> None:
        self._state.pinned = False

    def commit_activation(self, activation: ModelActivation) -> None:
        bundle = activation.bundle
        self._scorers.load_bundle(bundle)
        self._state.model_id = bundle.manifest.model_id
        self._update_thresholds(bundle.manifest.thresholds)

    def restore_bundle(self, bundle: Bundle | None) -> None:
        """Attach the bundle for `model_id`. None leaves the source without an active model."""
        if bundle is None:
            self._state.model_id, self._state.pinned = None, False
        else:
            self._scorers.load_bundle(bundle)

    def record_channel_kinds(self) -> None:
        self._state.channel_kinds = self._channels.traits["kind"].tolist()

    def reconcile_settings(self, detectors_with_state: Iterable[str]) -> SettingsChange:
        """Discard the scores and thresholds that the current settings invalidate.

        `detectors_with_state` names the online detectors that the live stream has state for.
        """
        state, settings, online = self._state, self._settings, self._scorers.online_detectors
        options = {name: settings.get_detector_options(name).model_dump_json() for name in online}
        channel_kinds = self._channels.traits["kind"][: len(state.channel_kinds)]
        kinds_changed = not np.array_equal(channel_kinds, state.channel_kinds)
        invalidated_detectors = [
            name
            for name in detectors_with_state
            if kinds_changed or options.get(name) != state.online_options.get(name)
        ]
        for name in invalidated_detectors:
            state.score_histories.pop(name, None)
        digest = compute_settings_digest(settings)
        digest_changed = state.settings_digest not in ("", digest)
        state.settings_digest, state.online_options = digest, options
        for name in online:
            if digest_changed or name not in state.thresholds:
                live_maxima = state.score_histories.get(name, ScoreHistory()).to_series()
                threshold = compute_threshold(name, online, settings, live_maxima=live_maxima)
                self._update_thresholds({name: threshold})
        return SettingsChange(invalidated_detectors, requires_fit=digest_changed)

    def _update_thresholds(self, thresholds: Mapping[str, Threshold]) -> None:
        self._state.thresholds.update(thresholds)
        self._scaled_thresholds = self._scale_thresholds()

    def _scale_thresholds(self) -> dict[str, float]:
        return {
            name: max(threshold.value * self._settings.threshold.scale, MIN_THRESHOLD)
            for name, threshold in self._state.thresholds.items()
        }


def compute_settings_digest(settings: EngineSettings) -> str:
    """Hash the settings that models and thresholds depend on.

    Snapshots store the digest, so a change to its input makes every source refit on upgrade.
    """
    keys = {"detector", "auto_novelty", "false_alarms_per_month", "group_within", "groups"}
    values = settings.model_dump(include=keys | {"detectors", "threshold"}, exclude_defaults=True)
    resolver = settings.build_channel_resolver()
    roles = _list_roles(resolver.list_configured_entries())
    return _hash_settings(repr(values), resolver.imported_layer, roles, settings.time.step)


@lru_cache(maxsize=4)  # Sources share a mission database, whose roles are slow to format.
def _hash_settings(
    values_text: str, imported: ImportedLayer, configured_roles: _Roles, step: int | None
) -> str:
    roles: dict[str, tuple[object, ...]] = {}
    for key, role in (*_list_roles(imported.entries.items()), *configured_roles):
        roles[key] = (*roles.get(key, ()), *role)
    return blake2b(f"({values_text}, {roles!r}, {step!r})".encode(), digest_size=8).hexdigest()


def _list_roles(entries: Iterable[tuple[str, ChannelSettings]]) -> _Roles:
    roles = []
    for key, entry in entries:
        # Keys that a format 1 settings file cannot have are included only if they are set.
        optional = tuple(filter(None, (entry.subsystem, entry.derived)))
        if entry.kind or entry.role != "monitored" or optional:
            roles.append((key, (entry.kind, entry.role, *optional)))
    return tuple(roles)
