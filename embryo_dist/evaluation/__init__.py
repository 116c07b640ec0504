"""Measuring a model's scores, on embryos that it has not seen."""
