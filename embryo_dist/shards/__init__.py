"""From users' exports to WebDataset shards, and back to pixels."""
