"""The methods: one file each, with its options. `registry` finds them by name."""
