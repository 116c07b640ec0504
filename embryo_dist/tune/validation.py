"""How a trial has done on validation, from the files of its run folder."""

import itertools
from collections.abc import Iterable, Iterator

from embryo_dist.data.task import choose_task
from embryo_dist.distributed.launch import Metrics
from embryo_dist.runs import Run, validation_score
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.tables import read_table
from embryo_dist.targets.scores import Scores, from_table


def validation_scores(run: Run, shards: Shards) -> list[Scores]:
    """The probe's, at the epoch that the run keeps."""
    task = choose_task(open_shards(shards.location), run.config())  # A plan's shards have been read already.
    return from_table(task.targets, read_table(run.validation_file))


def validations(run: Run) -> list[Metrics]:
    return [line for line in run.metrics() if "kept" in line] if run.metrics_file.exists() else []


def reports(run: Run, new: Iterable[Metrics] = ()) -> Iterator[Metrics]:
    """For ASHA, the best score so far after each epoch: first of earlier attempts, then of `new` epochs."""
    epoch, score = -1, 0.0
    for line in itertools.chain(validations(run), new):
        if line["epoch"] > epoch:
            epoch, score = line["epoch"], max(score, validation_score(line) or 0.0)
            yield {"epoch": epoch, "score": score}
