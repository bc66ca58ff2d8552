"""Telemanom: an LSTM forecasts each channel, and unusually high errors are anomalies.

From Hundman et al., "Detecting Spacecraft Anomalies Using LSTMs and Nonparametric Dynamic
Thresholding", KDD 2018. The forecaster also reads the telecommands and any channel whose role is
`input`, so a commanded change is expected. A score of 1 is the dynamic threshold.
"""

from midwatch.detectors.protocol import DEFAULT_WARMUP_ROWS
from midwatch.detectors.univariate.telemanom.model import FLOOR, fit, load
from midwatch.detectors.univariate.telemanom.options import TelemanomOptions

OPTIONS = TelemanomOptions
WARMUP_ROWS = DEFAULT_WARMUP_ROWS

__all__ = ["FLOOR", "OPTIONS", "WARMUP_ROWS", "fit", "load"]
