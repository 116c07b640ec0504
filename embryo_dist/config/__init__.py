"""Every command's options, as typed frozen dataclasses. Nothing here imports torch or pandas."""
