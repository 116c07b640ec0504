"""The `recipes` command. The recipes lie beside this file, so that a wheel has them."""

from pathlib import Path

from embryo_dist.config.recipes import RecipesConfig
from embryo_dist.config.schema import RECIPE_FOLDERS, RECIPES
from embryo_dist.files import write_text
from embryo_dist.terminal import say


def copy_recipes(config: RecipesConfig) -> list[Path]:
    """Copy out the site profiles, data recipes, sweeps and studies. Returns the files that are new."""
    written = []
    for folder in RECIPE_FOLDERS:
        for recipe in sorted((RECIPES / folder).iterdir()):
            if (copy := config.out / folder / recipe.name).exists():
                say(f"{copy} exists, and is left as it is")
            else:
                write_text(copy, recipe.read_text(encoding="utf-8"))
                written.append(copy)
    say(f"Wrote {len(written)} recipes into cluster/, shards/ and tune/ of {config.out}.")
    return written
