"""The tables of a comparison, said in plain sentences."""

import math

import pandas as pd

LEVEL = 0.05


def p_value(p: float, equals: str = "") -> str:
    return "< 0.001" if p < 0.001 else f"{equals}{p:.3f}"


def sensitivity_findings(sensitivity: pd.DataFrame) -> list[str]:
    """A sentence for each characteristic, or two if the models' order changes with the strength."""
    sentences = []
    for name, tests in sensitivity.groupby("perturbation", sort=False):
        title = str(name).capitalize()
        found = tests[tests["p_holm"] < LEVEL]
        for a_more, agreeing in found.groupby(found["effect_size"] > 0):
            more, less = "AB" if a_more else "BA"
            largest = agreeing.loc[agreeing["median_difference"].abs().idxmax()]
            sentences.append(
                f"{title}: {more} is more sensitive than {less} at {len(agreeing)} of {len(tests)} "
                f"strengths. At {largest.strength:g}, A's prediction moves by {largest.median_change_a:.3f} "
                f"and B's by {largest.median_change_b:.3f} (corrected p {p_value(largest.p_holm, '= ')})."
            )
        if found.empty:
            sentences.append(f"{title}: no difference is shown at any strength.")
    # The smallest p-value that n pairs can give is 2 / 2ⁿ.
    needed = math.floor(math.log2(2 * len(sensitivity) / LEVEL)) + 1
    if (patients := sensitivity["patients"].iloc[0]) < needed:
        sentences.append(
            f"No test could show a difference here: that takes {needed} patients, and there are {patients}. "
            "Widen --splits, or name other --data."
        )
    return sentences


def svcca_findings(svcca: pd.DataFrame) -> list[str]:
    layers = svcca.pivot(index="layer", columns="pair", values="similarity").dropna()
    if layers.empty:
        return ["Layers: none varies over these images, so their similarity is undefined."]
    above_chance = layers["A vs B"] - layers["A vs B, shuffled"]

    def at(layer: object) -> str:
        return (
            f"layer {layer} ({layers['A vs B'][layer]:.2f}, shuffled {layers['A vs B, shuffled'][layer]:.2f})"
        )

    closer = layers.index[layers["A vs B"] > layers[["A vs random", "B vs random"]].max(axis=1)]
    return [
        f"Layers: beyond the shuffled baseline, A and B are most alike at {at(above_chance.idxmax())} and "
        f"least at {at(above_chance.idxmin())}.",
        f"They are more like each other than either is like a random network at {len(closer)} of "
        f"{len(layers)} layers{': ' * bool(len(closer))}{', '.join(map(str, closer))}.",
    ]
