"""Options of `recipes`."""

from embryo_dist.config.schema import AbsolutePath, record


@record
class RecipesConfig:
    out: AbsolutePath
    """The folder in which to make cluster/, shards/ and tune/. No file is overwritten."""
