"""The training head and the classifiers."""
