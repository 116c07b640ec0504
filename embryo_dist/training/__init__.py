"""One loop, and the objectives, batches and checkpoints that it is given."""
