"""How a trial has done on validation, from the files of its run folder."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from embryo_dist.distributed.launch import Line
from embryo_dist.evaluation.scores import Scores
from embryo_dist.runs import Run
from embryo_dist.tables import read_table
from embryo_dist.training.plan import plan


def validation_scores(run: Run) -> Scores:
    """The probe's, at the epoch that the run keeps."""
    card, table = plan(run.config(), ranks=1).card, read_table(run.validation_file)
    if len(card.classes) == 2:
        score = table["score"].to_numpy(object).astype(float)
        probabilities = np.column_stack([1 - score, score])
    else:
        probabilities = table[[f"p_{name}" for name in card.classes]].to_numpy(object).astype(float)
    return Scores(card, table, pd.Index(card.classes).get_indexer(table["label"]), probabilities)


def validations(run: Run) -> list[Line]:
    return [line for line in run.metrics() if "kept" in line] if run.metrics_file.exists() else []


def reports(run: Run, new: Iterable[Line] = ()) -> Iterator[Line]:
    """For ASHA, the best AUC so far after each epoch: first of earlier attempts, then of `new` epochs."""
    epoch, score = -1, 0.0
    for line in itertools.chain(validations(run), new):
        if line["epoch"] > epoch:
            epoch, score = line["epoch"], max(score, line["val_auc"] or 0.0)
            yield {"epoch": epoch, "score": score}
