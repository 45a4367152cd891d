"""The training head and the two classifiers."""
