"""Weights & Biases: what a run logs, and the workspaces that show it."""
