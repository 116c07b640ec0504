"""The shard format: its manifest, writer, reader and storage, and what keeps its splits apart."""
