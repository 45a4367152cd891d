"""Class-incremental learning on a frozen Vision Transformer."""
