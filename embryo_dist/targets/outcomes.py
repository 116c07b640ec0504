"""Read a column of outcomes that belong to transfers, however the clinic has coded it.

An embryo's cell becomes its class if none or all of its transfer implanted. Otherwise it says how many did,
as `1 of 2`, or as `1+ of 2` for at least one.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from embryo_dist.errors import UserError
from embryo_dist.shards.reading import Shards
from embryo_dist.targets.columns import UNKNOWN, column, parse_numbers, read_column
from embryo_dist.terminal import counted

MOST_EMBRYOS = 8
DISCARDED = ("discard", "discarded")
NO_TRANSFER = ("0", "no", "false", "none", "not transferred", *DISCARDED)
SHARED = r"^(?P<least>\d)(?P<more>\+?) of (?P<size>\d)$"
CODINGS = {
    "count": "the number of a transfer's embryos that implanted",
    "share": "the share of a transfer's embryos that implanted",
    "embryo": "each embryo's own outcome, summed over its transfer",
    "pregnancy": "whether at least one of a transfer's embryos implanted",
}
"""They differ in what `1` or `yes` says of several embryos. The last reading is true under all of them."""


@dataclass(frozen=True, eq=False)
class Outcomes:
    cells: pd.Series
    """For each sample. One that cannot be read stays as it was written."""
    notes: tuple[str, ...]
    """How the column was read."""


def read_outcomes(shards: Shards, name: str, transfer: str, classes: tuple[str, ...]) -> Outcomes:
    embryos, unplaced = _embryos(shards, name, transfer)
    embryos = embryos.join(as_amounts(embryos["written"], classes))
    transfers = _transfers(embryos)
    _check_transfers(shards, embryos, transfers, transfer)
    _check_outcomes(embryos, transfers, name, transfer)

    # The test split has no say in how the others are read.
    tested = transfers["split"] == "test"
    usual, overall = _coding(transfers[~tested]), _coding(transfers)
    coding = pd.Series(np.where(tested, overall, usual), transfers.index)
    cells = embryos["key"].map(_cells(transfers, coding, classes))
    blank = embryos["amount"].isna()
    cells = cells.mask(blank & (cells == classes[0]) & (embryos["key"].map(coding) == "embryo"), "")
    cells = cells.mask(blank & ~embryos["written"].isin(["", *UNKNOWN]), embryos["written"])

    notes: tuple[str, ...] = (
        f"Column {name} is read as {CODINGS[usual]}.",
        _summary(embryos, transfers, cells, transfer),
    )
    if unplaced:
        notes += (
            f"These shards name no patient for {counted(unplaced, 'rejected embryo')} of transfers, so those "
            "transfers count as smaller than they were. Build the shards again to fix that.",
        )
    return Outcomes(shards.samples["embryo"].map(cells), notes)


def as_amounts(cells: pd.Series, classes: tuple[str, ...] = ("no", "yes")) -> pd.DataFrame:
    """Each cell's `amount`, NaN if it has none, and whether it `is_share`, as 0.5, 50%, 100 and 1/2 are."""
    text = (
        cells.map(dict.fromkeys((*DISCARDED, classes[0]), "0") | {classes[1]: "1"}).fillna(cells).astype(str)
    )
    number = parse_numbers(text)
    fraction = text.str.extract(r"^(\d) ?(?:/|of) ?([1-8])$").astype(float)
    percent = text.str.endswith("%") | (number > MOST_EMBRYOS)
    amount = number.mask(percent, number / 100).fillna(fraction[0] / fraction[1])
    is_share = percent | fraction[0].notna() | (amount % 1 > 0)
    amount = amount.where((amount >= 0) & ~(is_share & (amount > 1)))
    return pd.DataFrame({"amount": amount, "is_share": is_share & amount.notna()})


def _embryos(shards: Shards, name: str, transfer: str) -> tuple[pd.DataFrame, int]:
    """A row for each embryo, and for each that the build rejected from one of their transfers.

    Also counts the rejected ones whose transfer cannot be told.
    """
    samples = shards.samples
    given = {"id": column(samples, transfer), "written": read_column(samples, name)}
    held = samples.reindex(columns=["embryo", "patient", "cycle", "split"]).assign(**given, imaged=True)
    rejected = shards.rejected()
    lost = rejected.reindex(columns=["embryo", "patient", transfer, name], fill_value="").set_axis(
        ["embryo", "patient", "id", "written"], axis=1
    )
    lost = lost[(lost["id"] != "") & ~lost["embryo"].isin(held["embryo"])].drop_duplicates("embryo")

    # Earlier releases listed no patient for a rejected embryo. Ids that are unique in the clinic name her.
    moved = held[held["id"] != ""].drop_duplicates(["id", "patient"])
    nameless = (lost["patient"] == "") & lost["id"].isin(moved["id"])
    if unique := moved["id"].is_unique:
        lost["patient"] = lost["patient"].mask(nameless, lost["id"].map(moved.set_index("id")["patient"]))
    lost = lost.merge(moved[["id", "patient"]]).assign(imaged=False)

    embryos = pd.concat([held.drop_duplicates("embryo"), lost]).set_index("embryo")
    alone = np.where(embryos["id"] == "", embryos.index, "")  # One that was not transferred stands alone.
    embryos["key"] = embryos.groupby(["patient", "id", alone]).ngroup()
    return embryos, 0 if unique else int(nameless.sum())


def _transfers(embryos: pd.DataFrame) -> pd.DataFrame:
    transfers = (
        embryos.reset_index()
        .groupby("key")
        .agg(
            embryo=("embryo", "first"),
            id=("id", "first"),
            split=("split", "first"),
            cycles=("cycle", "nunique"),
            size=("embryo", "size"),
            given=("amount", "count"),
            amounts=("amount", "nunique"),
            amount=("amount", "max"),
            total=("amount", "sum"),
            is_share=("is_share", "any"),
        )
    )
    # Half of one embryo tells of a second, which the table lacks.
    sizes = np.arange(1, MOST_EMBRYOS + 1)
    implanted = np.outer(transfers["amount"].where(transfers["is_share"], 0), sizes)
    fits = (np.abs(implanted - implanted.round()) < 0.035) & (sizes >= transfers[["size"]].to_numpy())
    size = np.maximum(transfers["size"], sizes[fits.argmax(1)])
    return transfers.assign(size=size, fits=fits.any(1), differs=transfers["amounts"] > 1)


def _check_transfers(shards: Shards, embryos: pd.DataFrame, transfers: pd.DataFrame, transfer: str) -> None:
    blank_it = f"leave {transfer} blank for embryos that were not transferred"
    if len(words := embryos["id"][embryos["id"].isin(NO_TRANSFER)]):
        raise UserError(f"Column {transfer} has {words.iloc[0]}, which names no transfer: {blank_it}.")
    if (both := embryos["written"].isin(DISCARDED) & (embryos["id"] != "")).any():
        raise UserError(f"Embryo {both.idxmax()} was discarded, and its {transfer} is not blank: {blank_it}.")
    if (size := transfers["size"].max()) > MOST_EMBRYOS:
        raise UserError(
            f"One {transfer} has {size} embryos, and a transfer has at most {MOST_EMBRYOS}: {blank_it}."
        )
    if shards.manifest.group_by == "embryo" and transfers["id"][transfers["id"] != ""].duplicated().any():
        raise UserError(
            "These shards are split by embryo, so a transfer's embryos may lie in different splits: "
            "build them with a `patient` column, which may be the transfer's id."
        )


def _check_outcomes(embryos: pd.DataFrame, transfers: pd.DataFrame, name: str, transfer: str) -> None:
    def refuse(wrong: pd.Series, reason: str) -> None:
        if wrong.any():
            raise UserError(f"Embryo {transfers['embryo'][wrong].iloc[0]} {reason}.")

    amount, differs = transfers["amount"], transfers["differs"]
    refuse(
        (amount > 0) & (transfers["id"] == ""),
        f"implanted, and has no {transfer}: name its transfer, or if it had none, blank its {name}",
    )
    refuse(
        differs & (transfers["cycles"] > 1),
        f"shares its {transfer} with one of another cycle and outcome: number a patient's transfers "
        "through all her cycles",
    )
    refuse(
        differs & ((amount > 1) | transfers["is_share"]),
        f"is of a transfer whose rows differ in {name}: give them all the number that implanted",
    )
    refuse(~transfers["fits"], f"has a share for {name} that no number of embryos gives: correct it")
    # An embryo splits into twins now and then. Where that seems usual, the numbers are codes.
    usual = (amount > transfers["size"]).sum() > max(2, (amount > 0).sum() / 10)
    if usual or ((amount > 1).any() and not (embryos["amount"] == 0).any()):
        raise UserError(
            f"The numbers in {name} seem not to count implantations, as "
            f"{'many exceed their transfers in size' if usual else 'none is 0'}: list every transferred "
            f"embryo and write 0 for a failure, or if they are two codes, add --order {name}=YES,NO."
        )


def _coding(transfers: pd.DataFrame) -> str:
    """The one of CODINGS that the column shows. A few transfers whose rows differ may be slips."""
    successes = (transfers["given"] > 1) & (transfers["amount"] > 0)
    signs = {
        "count": (transfers["amount"] > 1).any(),
        "share": transfers["is_share"].any(),
        "embryo": transfers["differs"].sum() > successes.sum() / 4,
    }
    shown = [coding for coding, seen in signs.items() if seen]
    return shown[0] if len(shown) == 1 else "pregnancy"


def _cells(transfers: pd.DataFrame, coding: pd.Series, classes: tuple[str, ...]) -> pd.Series:
    amount, size = transfers["amount"], transfers["size"]
    summed = transfers["differs"] | ((coding == "embryo") & (amount == 1))
    shares = transfers["is_share"] | ((coding == "share") & (amount == 1))
    least = np.select([summed, shares], [transfers["total"], (amount * size).round()], amount.fillna(0))
    more = np.where(summed, transfers["given"] < size, ~shares & (coding == "pregnancy") & (amount == 1))
    shared = [
        f"{count:.0f}{'+' * flag} of {of}" for count, flag, of in zip(least, more.tolist(), size, strict=True)
    ]
    cells = np.select([amount.isna(), least == 0, least >= size], ["", *classes], shared)
    return pd.Series(cells, transfers.index)


def _summary(embryos: pd.DataFrame, transfers: pd.DataFrame, cells: pd.Series, transfer: str) -> str:
    moved, known = embryos["id"] != "", embryos["imaged"] & (cells != "")
    used = transfers.loc[embryos["key"][moved & known].unique()]
    shared = embryos["key"][cells.str.match(SHARED)].nunique()
    absent = used["size"].sum() - (embryos["imaged"] & embryos["key"].isin(used.index)).sum()
    counts = {
        "of those, with a shared outcome such as 1 of 2": shared,
        "their embryos that have no image, and count as average ones": absent,
        f"embryos with an outcome and no {transfer}, read as discarded": (known & ~moved).sum(),
    }
    details = "".join(f"; {what}: {count:,}" for what, count in counts.items() if count)
    return f"Transfers with an outcome: {len(used):,}{details}."
