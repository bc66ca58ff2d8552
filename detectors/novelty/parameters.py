"""The signal indices, and the constants that were searched on data.

docs/detection.md describes the selection. The constants in the other modules come from a
definition, a named kind of fault or the cause of a false alarm.
"""

from typing import NamedTuple

# Signals of the raw samples, which respond to a single glitch.
POINT = 0  # Exemplar distance of the newest sample and its difference.
ROUGHNESS = 1  # Mean absolute second difference of four samples.
# Sustained signals, which an isolated glitch does not move.
WINDOW = 2  # Exemplar distances of 4, 16 and 64 median-filtered samples: indices 2, 3 and 4.
NOISE = 5  # Minimum roughness of four consecutive windows.
# The signals from here on are dimensionless.
STILLNESS = 6  # Square root of the number of samples since the value changed.
PERIOD = 7  # Absolute log ratio of the latest cycle's length to the typical period.
EVENT = 8  # Up to 1 for an unfamiliar state or a counter restart.
SIGNAL_COUNT = 9
WINDOW_COUNT = 3


class Parameters(NamedTuple):
    """Selected constants. Decay rates are per full block, which is six hours."""

    # By signal index.
    weights: tuple[float, ...] = (2.5, 2.5, 1.7, 1.7, 1.7, 1.2, 2.6, 0.45, 2.6)
    # A signal is measured from this multiple of its mean block peak...
    offset_factor: float = 1.5
    # ...in units of its recent maximum excess, its mean peak and the channel's extent.
    excess_factor: float = 1.2
    mean_factor: float = 0.6
    extent_factor: float = 0.03
    mean_decay: float = 0.01
    excess_decay: float = 0.02
    # A peak is learned only up to this multiple of the mean, so that a fault hides no later one.
    peak_cap: float = 8.0
    glitch_peak_cap: float = 32.0  # For a raw signal, in a block without a sustained change.
    # Added distance of a new exemplar that did not alarm, as a fraction of its first distance.
    exemplar_penalty: float = 0.4
    # Scores are halved on a channel with this many samples.
    half_trust_samples: float = 2000.0
    # A block whose total exceeds the margin raises the routine level of its leading signals. The
    # log increase is larger if the cause was an isolated glitch.
    routine_margin: float = 0.5
    routine_step: float = 0.04
    glitch_step: float = 0.05
    # Weight of a channel's mean block peak in the divisor of its score.
    channel_factor: float = 7.0
    # Weight of the source's mean block peak in the divisor of the top channel and of the next five.
    lead_factor: float = 11.0
    agreement_factor: float = 0.4
    agreement_weight: float = 1.6
