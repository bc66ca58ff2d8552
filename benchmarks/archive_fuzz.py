"""The archive readers' fuzz test, with a configurable number of rounds and seed."""

import argparse
import resource
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import get_peak_megabytes, report_measurement
from support.archive_fuzzing import fuzz_archives


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    # Limit memory, so that a corrupt size field cannot exhaust the machine's.
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))
    with TemporaryDirectory() as directory:
        outcomes = fuzz_archives(Path(directory), arguments.rounds, arguments.seed)
    report_measurement("Corrupt archives and labels that were read", outcomes.pop("read", 0))
    has_packets = report_measurement("  packet files", outcomes.pop("packets read", 0), at_least=1)
    report_measurement("Rejected with an InputError", outcomes.pop("rejected", 0))
    report_measurement("Peak memory", get_peak_megabytes(), "MB", at_most=500)
    print(*outcomes, sep="\n")
    sys.exit(not (report_measurement("Crashes", outcomes.total(), at_most=0) and has_packets))


if __name__ == "__main__":
    main()
