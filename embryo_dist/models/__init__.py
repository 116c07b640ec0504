"""Encoders, projection heads and the saved model."""

import sys

# timm imports W&B if it can, for a logger that we never use: a second for every rank of every run.
if "wandb" not in sys.modules:
    sys.modules["wandb"] = None  # type: ignore[assignment]
    try:
        import timm  # noqa: F401
    finally:
        del sys.modules["wandb"]
