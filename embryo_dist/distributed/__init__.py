"""Ranks: starting them, their collectives, and the engines that keep their weights in step."""
