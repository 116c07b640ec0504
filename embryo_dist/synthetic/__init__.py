"""Synthetic time-lapse embryos, and the demo that runs the whole job on them."""
