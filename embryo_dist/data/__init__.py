"""From shards to batches: which rows a task uses, their order, their pixels and their augmentation."""
