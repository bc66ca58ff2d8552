"""Counts false episodes in two simulated years with seasons and ageing, for three budgets.

python -m benchmarks.budgets [DETECTOR [CHANNELS]...]     (novelty, at 10 and 500 channels)

The final runs add faults, to show that a larger budget catches more of them.
"""

import sys

from scipy.stats import poisson

from benchmarks.measure import report_measurement
from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.episodes import get_alarm_interval
from midwatch.backtest.simulator.mission import Mission
from midwatch.backtest.simulator.simulation import Simulation
from midwatch.engine.offline import replay_blocks
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.source import Source
from midwatch.engine.storage.memory_history import MemoryHistory
from midwatch.engine.times import MINUTE

BUDGETS = (0.25, 1, 4)
DAYS = 730
CONTACT_PATTERNS = {
    "in passes at 1 min": {"passes": True, "step": MINUTE},
    "always at 10 min": {"passes": False, "step": 10 * MINUTE},
}


def replay_alarms(simulation: Simulation, detector: str, budget: float) -> list[TimeRange]:
    settings = EngineSettings(detector=detector, false_alarms_per_month=budget)
    history = MemoryHistory(settings.training.window)
    source = Source("craft", settings, history)
    reports = replay_blocks(source, history, simulation.generate_blocks())
    latest = {message.episode_id: message for update in reports for message in update.messages}
    latest |= {message.episode_id: message for message in source.list_open_episodes()}
    return [get_alarm_interval(message) for message in latest.values()]


def main(detector: str = "novelty", *channel_counts: str) -> None:
    for channels in map(int, channel_counts or ("10", "500")):
        for contact, contact_options in CONTACT_PATTERNS.items():
            nominal = Simulation(Mission(7, channels, DAYS, faults_per_month=0, **contact_options))
            for budget in BUDGETS:
                expected_count = budget * DAYS / 30
                name = f"{channels} channels {contact}, {budget:g} a month"
                name += f" ({expected_count:.0f} in all)"
                count = len(replay_alarms(nominal, detector, budget))
                report_measurement(name, count, "false", at_most=poisson.ppf(0.95, expected_count))
    faulty = Simulation(Mission(7, 10, DAYS / 2, 3 * MINUTE, faults_per_month=8))
    for budget in BUDGETS:
        alarms = replay_alarms(faulty, detector, budget)
        caught = sum(
            any(start <= fault.end and end >= fault.start for start, end in alarms)
            for fault in faulty.faults
        )
        report_measurement(
            f"{len(faulty.faults)} faults in a year, {budget:g} a month", caught, "caught"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
