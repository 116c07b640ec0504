"""Options of `evaluate`, `predict` and `export`."""

from embryo_dist.config.schema import record


@record
class ReportOptions:
    unrelated_ids: bool = False
    """Declare that patient ids in these shards match those that a model has seen only by coincidence."""
