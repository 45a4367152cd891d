"""The frozen ViT that every method shares."""
