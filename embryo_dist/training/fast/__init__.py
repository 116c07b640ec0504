"""The fast path, and the self-check that it passes before it trains."""
