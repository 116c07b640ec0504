"""Encoders, projection heads and the saved model."""
