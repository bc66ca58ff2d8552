# The method of Alcarria et al. (arXiv:2609.10017), for reproducing and comparing.
# It monitors nothing for the first month, and its second month sets the threshold for years, so it
# is not for operations. docs/paper-method.md has its figures and the choices made here.

# One model, chosen by the mission profile. Name either detector to force it.
detector: auto
auto_novelty: false

# The paper's grid is 30s for ESA's Mission 1 and 18s for Mission 2.
# Without this, the step is inferred from the timestamps.
# time: {step: 30s}

# Fit on the entire previous month, alarms included, and always use the result.
training:
  first_after: 30d
  every: 30d
  window: 30d
  leave_out_alarms: false
  compare: false
  refit_on_change: false
  reselect: false

threshold:
  method: evt
  # The scores of a month that the model was not fitted on, anomalies included.
  calibration: out-of-sample
  alpha: 0.01
  tail_quantile: 0.98
  min_excesses: 30
  smoothing: 0.05
  clamp: 0.05

group_within: 6h

detectors:
  lstm-autoencoder:
    window: 64
    hidden: 64
    latent: 16
    optimiser: adam       # At a constant rate of 0.001.
    epochs: 30
    # In the channels' own units, which ESA has scaled to similar ranges. For channels of very
    # different magnitudes, use mean-square.
    score: raw-mean-square
    relations: false
    # The paper does not give the strides of its windows. These keep a month to seconds.
    score_every: 32
    epoch_share: 0.125
    epoch_windows: 240
  cluster-lof:
    variance: 0.95
    lof_weight: 0.7
    scale_quantile: 0.99
    relations: false
