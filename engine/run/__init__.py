"""A run: its plan, its folder and its checkpoints; and sweeps of runs."""
