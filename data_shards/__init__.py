"""Image datasets as indexed WebDataset shards."""
