"""The stored format of a tuning study: an Optuna SQLite file, its attributes and its digest."""

import hashlib
import json
from pathlib import Path

import optuna
from optuna.storages import RDBStorage
from optuna.trial import TrialState
from sqlalchemy import URL
from sqlalchemy.exc import DatabaseError

from midwatch.backtest.tuning.space import SearchSpace
from midwatch.backtest.tuning.trials import TrialRunner
from midwatch.backtest.variants import dump_engine_settings
from midwatch.engine.errors import InputError
from midwatch.engine.settings.schema import EngineSettings

STUDY_FORMAT_VERSION = 1
_STUDY_NAME = "midwatch"

# Attributes of the study.
_VERSION_KEY = "format_version"  # A study without this attribute has format 1.
_DIGEST_KEY = "fingerprint"

# Attributes of a trial.
SCALE_KEY = "scale"  # The best threshold scale of a completed trial.
DURATION_KEY = "seconds"  # The wall time of a completed trial.
TIMEOUT_BUDGET_KEY = "too_slow_for"  # The search budget, in seconds, under which it timed out.
FAILURE_REASON_KEY = "reason"


def compute_study_digest(runner: TrialRunner, base: EngineSettings, space: SearchSpace) -> str:
    """Hash the inputs that a trial's score depends on, except for the sample values.

    The hashed JSON is part of the stored format: changing it invalidates every existing study.
    """
    plan = runner.plan
    inputs = [
        STUDY_FORMAT_VERSION,
        dump_engine_settings(base),
        [(name, space.get_choices(name)) for name in space.detectors],
        plan.options.leave_out_events,
        plan.options.marks_every,
        [
            (source.name, source.sample_count, source.time_range, source.split_time)
            for source in plan.sources
        ],
        [
            (truth.window, truth.event_intervals.tolist(), [e.category for e in truth.events])
            for truth in (partition.earlier for partition in runner.partitions)
        ],
    ]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def open_study(path: Path, digest: str) -> optuna.Study:
    """Create or resume the study at `path`. Trials that were interrupted are marked as failed."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        storage = RDBStorage(URL.create("sqlite", database=str(path)).render_as_string())
    except DatabaseError as error:
        raise InputError(f"cannot store the study in {path}: {error.orig}") from None
    study = optuna.create_study(
        storage=storage, study_name=_STUDY_NAME, direction="maximize", load_if_exists=True
    )
    if (version := study.user_attrs.get(_VERSION_KEY, 1)) != STUDY_FORMAT_VERSION:
        raise InputError(
            f"{path} has study format {version}, and this version of Midwatch reads format "
            f"{STUDY_FORMAT_VERSION}; upgrade Midwatch, or name another file with --study"
        )
    if study.user_attrs.get(_DIGEST_KEY, digest) != digest:
        raise InputError(
            f"{path} is the study of another archive, labels, settings or choice of detectors; "
            "delete it, or name another with --study"
        )
    study.set_user_attr(_VERSION_KEY, STUDY_FORMAT_VERSION)
    study.set_user_attr(_DIGEST_KEY, digest)
    for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
        study.tell(trial.number, state=TrialState.FAIL)
    return study
