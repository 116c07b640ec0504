"""The CNN that finds the embryo in a frame: its model, its data and its training."""
