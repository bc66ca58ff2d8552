"""Every detector by name. A module is imported on first use, to keep start-up fast and small."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import cast

from midwatch.detectors.options import Options, ThresholdMethod
lazy from midwatch.detectors import novelty
lazy from midwatch.detectors.multivariate import autoencoder, cluster_lof
lazy from midwatch.detectors.protocol import Detector, OnlineDetector
lazy from midwatch.detectors.univariate import (
    isolation_forest,
    learned_limits,
    matrix_profile,
    telemanom,
    zscore,
)

AUTO = "auto"

type _Importer = Callable[[], Detector[Options]]


@dataclass(frozen=True)
class DetectorEntry:
    """What the engine knows about a detector without importing it."""

    import_detector: _Importer
    threshold_method: ThresholdMethod = "budget"
    # Scores channels jointly, so its groups are split by sample rate and by size.
    multichannel: bool = False
    # Implements `OnlineDetector`. Set by `_define_online_entry`, which has mypy check that.
    online: bool = False
    # Steps without an alarm that close an episode, if that is longer than `group_within`.
    quiet_steps: float = 1.5
    # Option defaults when `auto` runs it beside `novelty` to detect broken relations.
    companion_options: Mapping[str, float] = field(default_factory=dict)


def _check_protocol[OptionsT: Options](importer: Callable[[], Detector[OptionsT]]) -> _Importer:
    """Have mypy check a module against `Detector`, then erase its options type.

    The cast is safe provided that callers build the options from that module's `OPTIONS`.
    """
    return cast("_Importer", importer)


def _define_online_entry[OptionsT: Options](
    importer: Callable[[], OnlineDetector[OptionsT]], *, quiet_steps: float
) -> DetectorEntry:
    return DetectorEntry(_check_protocol(importer), online=True, quiet_steps=quiet_steps)


DETECTORS = {
    # A change takes 16 steps to fill its windows; fewer quiet steps would split the episode.
    "novelty": _define_online_entry(lambda: novelty, quiet_steps=16),
    "lstm-autoencoder": DetectorEntry(
        _check_protocol(lambda: autoencoder),
        multichannel=True,
        companion_options={
            "window": 32,
            "hidden": 32,
            "epochs": 8,
            "epoch_share": 0.025,
            "epoch_windows": 256,
            "score_every": 16,
        },
    ),
    "cluster-lof": DetectorEntry(
        _check_protocol(lambda: cluster_lof),
        multichannel=True,
        companion_options={"references": 2048},
    ),
    "limits": DetectorEntry(_check_protocol(lambda: learned_limits), threshold_method="fixed"),
    "zscore": DetectorEntry(_check_protocol(lambda: zscore)),
    "isolation-forest": DetectorEntry(_check_protocol(lambda: isolation_forest)),
    "matrix-profile": DetectorEntry(_check_protocol(lambda: matrix_profile)),
    "telemanom": DetectorEntry(_check_protocol(lambda: telemanom), threshold_method="fixed"),
}
DETECTOR_NAMES = (AUTO, *DETECTORS)


def get_detector(name: str) -> Detector[Options]:
    return DETECTORS[name].import_detector()


def get_online_detector(name: str) -> OnlineDetector[Options]:
    if not DETECTORS[name].online:
        raise ValueError(f"{name!r} is not an online detector")
    return cast("OnlineDetector[Options]", get_detector(name))
