"""The learner: one training loop, passes for features, and predictions."""
