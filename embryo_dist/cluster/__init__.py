"""Slurm jobs, and a check of the node."""
