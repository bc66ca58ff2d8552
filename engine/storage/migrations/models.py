"""Migration of model bundles, and of the state of fitted detectors."""

from midwatch.engine.storage.migrations.documents import (
    Document,
    rename_fields,
    rename_present_keys,
)
from midwatch.engine.storage.migrations.telemetry import upgrade_columns

_CHANNELWISE_KEYS = {"numbers": "numeric_columns", "states": "state_columns", "seen": "known_codes"}
_MULTIVARIATE_KEYS = {
    "core_usual": "core_error_scale",
    "relations_partners": "relations_predictors",
    "relations_usual": "relations_error_scale",
}
_MODEL_KEYS = {
    "limits": _CHANNELWISE_KEYS | {"middle": "midpoint", "reach": "half_width"},
    "zscore": _CHANNELWISE_KEYS | {"least": "min_deviation", "allowance": "tail_ratio"},
    "isolation-forest": _CHANNELWISE_KEYS
    | {
        "position": "split_offset",
        "cut": "split_value",
        "depth": "leaf_depth",
        "usual_depth": "reference_depth",
    },
    "matrix-profile": _CHANNELWISE_KEYS
    | {"levels": "quantized", "whole": "complete", "unit": "scale"},
    "telemanom": _CHANNELWISE_KEYS
    | {
        "middle": "midpoint",
        "half": "half_range",
        "seed": "initial_errors",
        "input_half": "input_half_range",
    },
    "cluster-lof": _MULTIVARIATE_KEYS | {"core_watched": "core_residual_mask"},
    "lstm-autoencoder": _MULTIVARIATE_KEYS | {"core_jump": "core_max_change"},
}
# A snapshot does not name the detector of each state, but no two detectors share one of these keys.
_STATE_KEYS = {
    "turn": "rotation",
    "units": "lstm_state",
    "recent": "recent_errors",
    "filled": "rows_since_update",
    "bar": "threshold",
    "held": "last_reconstruction",
}


def upgrade_bundle(bundle: Document) -> None:
    rename_fields(bundle, fitted="fitted_groups")
    upgrade_columns(bundle["columns"])
    upgrade_thresholds(bundle["manifest"]["thresholds"])
    for group, fitted in zip(bundle["manifest"]["groups"], bundle["fitted_groups"], strict=True):
        rename_present_keys(fitted["arrays"], **_MODEL_KEYS[group["detector"]])


def upgrade_thresholds(thresholds: Document) -> None:
    for threshold in thresholds.values():
        rename_fields(threshold, sound="reliable")


def upgrade_fitted_state(state: Document) -> None:
    rename_present_keys(state, **_STATE_KEYS)
