"""How options are declared, checked, and moved to and from YAML."""

import dataclasses
import difflib
import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, dataclass_transform

import pydantic
import yaml

from embryo_dist.errors import UserError

T = TypeVar("T")

RECIPES = Path(__file__).parents[1] / "recipes"
RECIPE_FOLDERS = ("cluster", "shards", "tune")

CHOICES_SHOWN = 50

POSITIONAL = "positional"
"""In `Annotated[...]`: the command line gives this field without a flag."""


def _locate(place: object) -> object:
    if not isinstance(place, str | Path) or "://" in str(place):
        return place
    return os.path.abspath(os.path.expanduser(place))


# Paths are made absolute once, here: ranks, trials and Slurm jobs start in other folders.
AbsolutePath = Annotated[Path, pydantic.BeforeValidator(_locate)]
Location = Annotated[str, pydantic.BeforeValidator(_locate)]
"""A local folder, or the URL of one in an object store."""


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(dataclasses.field,))
def record(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that checks and converts its fields; their docstrings are the help.

    A wrong value raises UserError, whether it came from a flag, a file or Python.
    """
    rules = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    made: Any = pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=rules)
    validate = made.__init__

    @functools.wraps(validate)
    def __init__(self: Any, /, **values: Any) -> None:
        try:
            validate(self, **values)
        except pydantic.ValidationError as invalid:
            raise UserError(_explain(invalid, [field.name for field in dataclasses.fields(self)])) from None

    made.__init__ = __init__
    return cast(type[T], made)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def nearest(word: str, known: Iterable[str], spelt: Callable[[str], str] = str) -> str:
    """The end of a sentence about an unknown `word`: the likely meaning, or else the choices."""
    choices = sorted(known)
    if match := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {spelt(match[0])}?"
    more = ", and others" * (len(choices) > CHOICES_SHOWN)
    return f"choose from {', '.join(map(spelt, choices[:CHOICES_SHOWN]))}{more}."


def _explain(invalid: pydantic.ValidationError, known: list[str]) -> str:
    """What is wrong, in one sentence. A misspelt name comes first: it may be why another is missing."""
    errors = invalid.errors()
    first = next((error for error in errors if error["type"] == "unexpected_keyword_argument"), errors[0])
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    name, *within = map(str, first["loc"])
    if first["type"] == "missing":
        return f"{' '.join([flag(name), *within])} is required."
    if first["type"] == "unexpected_keyword_argument":
        if within:
            return f"There is no option {within[-1]} under {name}: check its spelling."
        return f"There is no option {name}: {nearest(name, known)}"
    # A union reports one error for each of its alternatives.
    wanted = [
        error["msg"].removeprefix("Input should be ").partition(", unable")[0]
        for error in errors
        if error["loc"][0] == name
    ]
    return f"{flag(name)} cannot be {first['input']!r}: it should be {', or '.join(dict.fromkeys(wanted))}."


def to_values(options: object) -> dict[str, Any]:
    """The plain values that make an equal record."""
    return pydantic.TypeAdapter(type(options)).dump_python(options, mode="json")


def to_yaml(options: object) -> str:
    return yaml.safe_dump(to_values(options), sort_keys=False, allow_unicode=True)


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would read the time 12:00:00 in base 60, the id 010 in base 8, and the class `no` as False."""


def _as_written(loader: _Loader, node: yaml.ScalarNode) -> object:
    if re.fullmatch(r"0|-?[1-9]\d*", node.value):
        return int(node.value)
    return {"true": True, "false": False}.get(node.value.lower(), node.value)


for _tag in ("int", "bool"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _as_written)


def read_yaml(path: Path | str) -> dict[str, Any]:
    """The options in a file, whose keys may be spelt as the flags are (`batch-size`).

    Where `tune/joint.yaml`, say, is not a file, it names the recipe of that name that ships with us.
    """
    path = Path(path)
    name = Path(*path.parts[-2:])
    if not path.exists() and path.absolute() == name.absolute() and name.parent.name in RECIPE_FOLDERS:
        if not (RECIPES / name).is_file():
            shipped = [f"{name.parent}/{file.name}" for file in (RECIPES / name.parent).glob("*.yaml")]
            raise UserError(f"{path} is neither a file nor a shipped recipe: {nearest(str(name), shipped)}")
        path = RECIPES / name
    try:
        values = yaml.load(path.read_bytes(), _Loader) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} should hold lines of the form `option: value`.")
    return {str(key).replace("-", "_"): value for key, value in values.items()}
