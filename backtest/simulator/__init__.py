"""A seeded spacecraft simulator with labelled faults, for the demo, tests and benchmarks."""

from midwatch.backtest.simulator.mission import FAULT_KINDS, Fault, Mission
from midwatch.backtest.simulator.simulation import Simulation

__all__ = ["FAULT_KINDS", "Fault", "Mission", "Simulation", "simulate"]

simulate = Simulation  # The entry point that docs/simulator.md documents.
