"""What a record says about its options: the source of the flags, of `--help` and of the reference."""

import ast
import dataclasses
import inspect
import itertools
import types
import typing
from collections.abc import Iterator
from typing import Any, Literal

from embryo_dist.config.schema import POSITIONAL

Form = Literal["positional", "switch", "flag", "mapping"]


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    form: Form
    """A mapping comes from a file or from Python, never from the command line."""
    takes: str
    """The value as help shows it, such as `N|all`."""
    many: bool
    required: bool
    help: str


def describe(options: type) -> list[Option]:
    """Those that are needed come first, and then a class's own before those that it inherits."""
    fields = {field.name: field for field in dataclasses.fields(options)}
    hints = typing.get_type_hints(options, include_extras=True)
    found = [_option(fields[name], hints[name], text) for name, text in _docstrings(options).items()]
    return sorted(found, key=lambda option: (option.form != "positional", not option.required))


def _option(field: dataclasses.Field[Any], hint: Any, text: str) -> Option:
    kinds = list(_alternatives(hint))
    origins = [typing.get_origin(kind) for kind in kinds]
    form: Form = "mapping" if dict in origins else "switch" if bool in kinds else "flag"
    if POSITIONAL in getattr(hint, "__metadata__", ()):
        form = "positional"
    literals = [kind for kind in kinds if typing.get_origin(kind) is Literal]
    words = [str(word) for literal in literals for word in typing.get_args(literal)]
    words += ["COLUMN"] * (int in kinds and str in kinds)
    takes = "|".join(["N"] * (int in kinds) + words) or ("X" if float in kinds else field.name.upper())
    required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    if field.default is not False and field.default not in (dataclasses.MISSING, None, ()):
        shown = " ".join(field.default) if isinstance(field.default, tuple) else field.default
        text += f" Default: {'on' if shown is True else shown}."
    return Option(field.name, form, takes, tuple in origins, required, text)


def _docstrings(options: type) -> dict[str, str]:
    found: dict[str, str] = {}
    for cls in filter(dataclasses.is_dataclass, options.__mro__):
        (definition,) = ast.parse(inspect.getsource(cls)).body
        for line, below in itertools.pairwise([*getattr(definition, "body", ()), None]):
            if isinstance(line, ast.AnnAssign):
                text = ast.literal_eval(below.value) if isinstance(below, ast.Expr) else ""
                found.setdefault(ast.unparse(line.target), " ".join(text.split()))
    return found


def _alternatives(hint: Any) -> Iterator[Any]:
    """The types that a hint allows, with unions, annotations and tuples taken apart."""
    if typing.get_origin(hint) is typing.Annotated:
        yield from _alternatives(typing.get_args(hint)[0])
    elif typing.get_origin(hint) in (typing.Union, types.UnionType):
        for member in typing.get_args(hint):
            yield from _alternatives(member)
    else:
        yield hint
        if typing.get_origin(hint) is tuple:
            yield from _alternatives(typing.get_args(hint)[0])
