"""What a model's folder holds, and how it is written and read. Only `files` needs PyTorch."""
