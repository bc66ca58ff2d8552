"""Model bundles: scheduling, training and scoring."""
