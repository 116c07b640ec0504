"""Scoring embryos, measuring the scores, and the report."""
