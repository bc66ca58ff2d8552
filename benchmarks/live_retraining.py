"""The cost of retraining on a month of data, for 20 sources of 500 channels at 1 Hz.

One source is fitted and the result multiplied. Its month is 1.3 billion samples, so the history is
generated on demand. The generation time is replaced by the cost of reading as many samples from
Parquet, extrapolated from a small history.

python -m benchmarks.live_retraining
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import msgspec
import numpy as np

from benchmarks import live_common
from benchmarks.measure import get_peak_megabytes, report_measurement, time_call
from midwatch.daemon.store.history import ParquetHistory
from midwatch.engine.models.bundle import Bundle
from midwatch.engine.models.training import fit_bundle
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.source import Source
from midwatch.engine.storage.memory_history import MemoryHistory
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import EARLIEST, LATEST, MONTH, SECOND

SOURCE_COUNT, CHANNEL_COUNT = 20, 500


class GeneratedHistory:
    """Simulated rows at a 10 s step, each repeated ten times to give 1 Hz."""

    sample_count, generation_seconds = 0, 0.0

    def read(self, start: int, end: int) -> Iterator[Samples]:
        start_time, first = process_time(), start // SECOND - live_common.START
        for names, time, rows in live_common.generate_tables(
            CHANNEL_COUNT, first, (end - start) // SECOND // 10, 10
        ):
            for offset in range(0, len(time), 25):
                timestamps = (time[offset : offset + 25, None] + np.arange(10)).ravel() * SECOND
                block = Samples.from_table(
                    names, timestamps, rows[offset : offset + 25].repeat(10, 0)
                )
                self.sample_count += len(block)
                self.generation_seconds += process_time() - start_time
                yield block
                start_time = process_time()


def main() -> None:
    source = Source("K0", EngineSettings(training={"first_after": "1h"}), MemoryHistory(None))
    with TemporaryDirectory() as directory:
        stored = ParquetHistory(Path(directory), "K0")
        for names, time, rows in live_common.generate_tables(CHANNEL_COUNT, 0, 4000):
            source.feed_samples(block := Samples.from_table(names, time * SECOND, rows))
            stored.append(block)
        stored.stage_flush(1)
        stored.commit_flush()
        read_timing = time_call(lambda: sum(map(len, stored.read(EARLIEST, LATEST))))
        report_measurement(
            "history on disk", stored.size_bytes / read_timing.result, "bytes per sample"
        )
    request, history = source.pending_fit, GeneratedHistory()
    job = msgspec.structs.replace(request.job, end=request.start + MONTH)
    fit_timing = time_call(lambda: fit_bundle(replace(request, job=job), history))
    assert isinstance(fit_timing.result, Bundle), fit_timing.result
    print("Fitted", ", ".join(group.detector for group in fit_timing.result.manifest.groups))
    seconds = (
        fit_timing.cpu_seconds
        - history.generation_seconds
        + history.sample_count * read_timing.cpu_seconds / read_timing.result
    )
    report_measurement(
        f"one source, reading {history.sample_count:,} samples", seconds, "CPU seconds"
    )
    report_measurement("  peak memory", get_peak_megabytes(), "MB")
    report_measurement(
        f"{SOURCE_COUNT} sources, sequentially", SOURCE_COUNT * seconds / 3600, "h", at_most=24
    )


if __name__ == "__main__":
    main()
