"""What the commands share: their flags, the plans that follow from them, and printing."""
