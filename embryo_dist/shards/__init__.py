"""The shard format: its manifest, writer, reader and stores, and what keeps its splits apart."""
