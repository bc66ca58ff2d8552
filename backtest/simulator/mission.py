"""The parameters of a simulation. Times are Unix nanoseconds."""

from dataclasses import dataclass
from typing import Literal, get_args

from midwatch.engine.errors import InputError
from midwatch.engine.times import DAY, EARLIEST, HOUR, LATEST, MINUTE, SECOND

FaultKind = Literal[
    "spike",
    "step",
    "ramp",
    "noise",
    "period",
    "stuck",
    "quiet",
    "new_state",
    "rate",
    "relation",
    "new_level",
]
FAULT_KINDS: tuple[FaultKind, ...] = get_args(FaultKind)
MIN_CHANNELS, MAX_CHANNELS = 10, 10_000
MAX_EVENTS_PER_MONTH = 30


@dataclass(frozen=True)
class Fault:
    """Affects one channel from `start` to `end` inclusive. A `new_level` persists after `end`."""

    kind: FaultKind
    channel: str
    start: int
    end: int
    size: float = 1.0  # Signed. For most kinds, a multiple of the sensor's amplitude.


@dataclass(frozen=True)
class Mission:
    seed: int = 0
    channels: int = MIN_CHANNELS
    days: float = 60
    step: int = MINUTE
    passes: bool = False  # If true, there are samples only during ground station passes.
    faults_per_month: float = 2
    fault_kinds: tuple[FaultKind, ...] = FAULT_KINDS
    clean_days: float = 7  # No random fault starts before this.
    scripted_faults: tuple[Fault, ...] = ()  # In addition to the random faults.
    manoeuvres_per_month: float = 0
    start: int = 1_577_836_800 * SECOND  # 2020-01-01

    def __post_init__(self) -> None:
        max_rate = MAX_EVENTS_PER_MONTH
        rules = {
            "the seed must be from 0 to 2^32 - 1": 0 <= self.seed < 2**32,
            f"channels must be from {MIN_CHANNELS} to {MAX_CHANNELS:,}": (
                MIN_CHANNELS <= self.channels <= MAX_CHANNELS
            ),
            "the step must be from 1ms to 1h": SECOND // 1000 <= self.step <= HOUR,
            "days must be above 0, and the mission must lie between the years 1900 and 2150": (
                EARLIEST <= self.start < self.start + self.days * DAY <= LATEST
            ),
            "clean days must be from 0 to 36,500": 0 <= self.clean_days <= 36_500,
            f"faults a month must be from 0 to {max_rate}": 0 <= self.faults_per_month <= max_rate,
            f"manoeuvres a month must be from 0 to {max_rate}": (
                0 <= self.manoeuvres_per_month <= max_rate
            ),
            f"fault kinds must be some of {', '.join(FAULT_KINDS)}": (
                bool(self.fault_kinds) and set(self.fault_kinds) <= set(FAULT_KINDS)
            ),
        }
        if violations := [rule for rule, is_satisfied in rules.items() if not is_satisfied]:
            raise InputError("; ".join(violations))

    @property
    def row_count(self) -> int:
        return max(1, round(self.days * DAY) // self.step)

    @property
    def end(self) -> int:
        """The last time that may have samples."""
        return self.start + (self.row_count - 1) * self.step
