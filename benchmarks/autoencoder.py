"""Compares retraining `lstm-autoencoder` on a month of 76 channels at 30 s with plain torch.

The peer uses the paper's settings: every training window in each of up to 30 epochs, Adam at
0.001, and early stopping. Both get the same features and validation rows, on one thread.
Midwatch's time includes scaling, relations and calibration; the peer's is training only.

The peer takes about 15 minutes, so by default it runs a tenth of an epoch, which is extrapolated
to 30 epochs, and the losses are not compared. `--full` runs it to completion.
"""

import argparse
import sys
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn

from benchmarks.measure import Timing, report_measurement, time_call
from benchmarks.month import get_own_peak_megabytes, run_isolated, simulate_month
from midwatch.detectors.multivariate import autoencoder as lstm_autoencoder
from midwatch.detectors.multivariate.autoencoder.inference import reconstruct_windows
from midwatch.detectors.multivariate.autoencoder.training import Autoencoder
from midwatch.detectors.multivariate.features import FeatureEncoder

WINDOW_SIZE, MAX_EPOCHS, EARLY_STOPPING_EPOCHS, BATCH_SIZE = 64, 30, 5, 64
SHORT_RUN_FRACTION = 0.1
VALIDATION_STRIDE = 16


def time_midwatch() -> tuple[Timing, float]:
    rows, layout = simulate_month(76, 30)
    options = lstm_autoencoder.OPTIONS()
    with threadpool_limits(1):
        lstm_autoencoder.fit(rows[:200], layout, options)  # Imports and compiles.
        run = time_call(lambda: lstm_autoencoder.fit(rows, layout, options))
    megabytes = get_own_peak_megabytes()  # Before the loss is computed, which is not part of a fit.
    model: Any = run.result.model
    values = model.encoder.encode(rows, {}).values
    split = lstm_autoencoder.split_windows(rows.after_gap, WINDOW_SIZE)
    starts = split.validation_starts[::VALIDATION_STRIDE].copy()
    errors = reconstruct_windows(
        model.core.weights, values, values, starts, WINDOW_SIZE
    ).squared_errors
    return Timing(run.cpu_seconds, run.wall_seconds, float(errors.mean())), megabytes


def time_plain_torch(epochs: int, epoch_fraction: float) -> Timing:
    rows, layout = simulate_month(76, 30)
    values = torch.from_numpy(FeatureEncoder.fit(rows, layout).matrix.values)
    split = lstm_autoencoder.split_windows(rows.after_gap, WINDOW_SIZE)
    training = torch.from_numpy(split.training_starts)
    validation = torch.from_numpy(split.validation_starts)
    windows = values.unfold(0, WINDOW_SIZE, 1).transpose(1, 2)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = Autoencoder(values.shape[1], 64, 16)
    optimiser = torch.optim.Adam(network.parameters(), 1e-3)

    def compute_loss(starts: torch.Tensor) -> torch.Tensor:
        batch = windows[starts]
        return nn.functional.mse_loss(network(batch), batch)

    def train_network() -> float:
        losses: list[float] = []
        while len(losses) < epochs and (
            not losses or len(losses) - np.argmin(losses) <= EARLY_STOPPING_EPOCHS
        ):
            order = torch.randperm(len(training))[: round(epoch_fraction * len(training))]
            for starts in training[order].split(BATCH_SIZE):
                optimiser.zero_grad()
                compute_loss(starts).backward()
                optimiser.step()
            with torch.no_grad():
                losses.append(
                    compute_loss(validation[:: round(VALIDATION_STRIDE / epoch_fraction)]).item()
                )
        return min(losses)

    compute_loss(training[:BATCH_SIZE]).backward()
    return time_call(train_network)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true")
    full = parser.parse_args().full
    (midwatch_run, megabytes), _ = run_isolated(time_midwatch)
    peer = time_plain_torch(MAX_EPOCHS, 1) if full else time_plain_torch(1, SHORT_RUN_FRACTION)
    seconds = peer.cpu_seconds if full else peer.cpu_seconds * MAX_EPOCHS / SHORT_RUN_FRACTION
    targets_met = [
        report_measurement(
            "lstm-autoencoder, a month retrained", midwatch_run.cpu_seconds, "CPU s"
        ),
        report_measurement(
            f"plain torch{'' if full else ', scaled from a tenth of an epoch'}", seconds, "CPU s"
        ),
        report_measurement(
            "speed against plain torch", seconds / midwatch_run.cpu_seconds, "x", at_least=10
        ),
        report_measurement("peak memory", megabytes, "MB", at_most=1000),
        report_measurement("validation loss", midwatch_run.result),
    ]
    if full:
        report_measurement("plain torch's validation loss", peer.result)
        targets_met += [
            report_measurement(
                "loss against plain torch", midwatch_run.result / peer.result, "x", at_most=1.05
            )
        ]
    return all(targets_met)


if __name__ == "__main__":
    sys.exit(not main())
