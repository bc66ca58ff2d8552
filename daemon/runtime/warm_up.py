"""Loads or compiles the engine's Numba functions before the first telemetry needs them."""

from dataclasses import replace

import numpy as np

from midwatch.daemon.runtime.child_process import start_child, watch_parent
from midwatch.detectors.common.compilation import observe_compilation
from midwatch.engine.models.bundle import Bundle
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.similarity.matching import Pattern
from midwatch.engine.similarity.series import Series
from midwatch.engine.source import Source
from midwatch.engine.storage.arrow import to_arrow
from midwatch.engine.storage.memory_history import MemoryHistory
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import DAY, MINUTE

_ROWS = np.arange(32)
_LEARNED_ROW_COUNT = 1000
_LIMITED_CHANNEL = {"a": {"limits": {"high": 9}}}


class _CacheMissError(Exception):
    pass


def load_cached_kernels() -> bool:
    """Return False, without compiling, if Numba's cache lacks any function of the warm-up."""

    def cancel_compilation() -> None:
        raise _CacheMissError

    try:
        with observe_compilation(cancel_compilation):
            run_kernels()
    except _CacheMissError:
        return False
    return True


def fill_kernel_cache() -> None:
    """Compile the limit check in this thread, and everything else in a child process.

    A process compiles one function at a time, so the main loop would wait for the detector here.
    """
    with start_child(__name__) as child:
        settings = EngineSettings.model_validate({"channels": _LIMITED_CHANNEL})
        Source("", settings, MemoryHistory(None)).check_limits_only(_create_samples(), 0)
        child.wait()
    run_kernels()  # If the child failed, this compiles the rest.


def load_arrow() -> None:
    """Arrow imports pandas on first use, which would delay the first checkpoint."""
    to_arrow("", _create_samples())


def run_kernels() -> None:
    """Call every function of the default settings, starting with those that precede an alarm."""
    samples = _create_samples()
    bundles: dict[str, Bundle] = {}
    history = MemoryHistory(None)
    source = Source("", EngineSettings(), history)
    source.pause_scoring()
    source.feed_samples(samples[:16])
    # The limit check has separate kernels for a reload, a quarantined sample and a timeout.
    channels = _LIMITED_CHANNEL | {"b": {"derived": "a"}}
    settings = EngineSettings.model_validate({"channels": channels})
    source = Source.from_snapshot(source.to_snapshot(), settings, history, bundles.__getitem__)
    source.feed_samples(samples[16:-1])
    source.feed_samples(replace(samples[-1:], time=np.array([DAY])), now=1)
    source.advance_wall_clock(DAY)
    source.resume_scoring()
    # A learned alarm needs a channel that has finished warming up.
    rows = np.arange(_LEARNED_ROW_COUNT)
    values = np.sin(rows) + 100 * (rows > _LEARNED_ROW_COUNT - len(_ROWS))
    Source("", EngineSettings(), MemoryHistory(None)).feed_samples(
        Samples.from_table(["a"], rows * MINUTE, values[:, None])
    )
    # Daily statistics have kernels that first run at midnight, and after three weeks.
    Source("", EngineSettings(), MemoryHistory(None)).feed_samples(
        replace(samples, time=_ROWS * DAY)
    )
    # A search must not hold the compiler's lock when the main loop needs it.
    Pattern(Series(samples.time, samples.value), 0, MINUTE)


def _create_samples() -> Samples:
    return Samples.from_table(["a"], _ROWS * MINUTE, _ROWS[:, None].astype(np.float64))


if __name__ == "__main__":
    watch_parent()
    run_kernels()
