"""The networks inside an encoder, and where their weights come from."""
