"""The commands, and the command line that their options imply."""

import argparse
import ast
import dataclasses
import inspect
import itertools
import pkgutil
import types
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

from embryo_dist.config.schema import POSITIONAL, flag, from_values, nearest, read_yaml
from embryo_dist.errors import UserError


@dataclasses.dataclass(frozen=True)
class Command:
    summary: str
    function: str
    """Its name in the `embryo_dist` package."""
    options: str
    """The name, likewise, of the dataclass that the function takes."""

    def options_class(self) -> type:
        options: type = pkgutil.resolve_name(f"embryo_dist:{self.options}")
        return options


COMMANDS = {
    "demo": Command("Run the whole job on synthetic embryos.", "demo", "DemoConfig"),
    "shards build": Command("Turn frames and labels into shards.", "build_shards", "BuildConfig"),
    "shards verify": Command("Check shards against their manifest.", "verify_shards", "VerifyConfig"),
    "shards detector": Command(
        "Train the CNN that finds embryos in frames.", "train_detector", "DetectorConfig"
    ),
    "train": Command("Train, score and report one model.", "train", "TrainConfig"),
    "evaluate": Command("Report on runs, on their own shards or others.", "evaluate", "EvaluateConfig"),
    "predict": Command("Score and rank embryos from raw frames.", "predict", "PredictConfig"),
    "export": Command("Write a model as ONNX.", "export", "ExportConfig"),
    "sweep": Command("Search training options with Ray Tune.", "sweep", "SweepConfig"),
    "study": Command("Repeat a set of runs over seeds and tabulate them.", "study", "StudyConfig"),
    "compare": Command("Show what two models each rely on.", "compare", "CompareConfig"),
    "submit": Command("Run any other command as a Slurm job.", "submit", "SubmitConfig"),
    "dashboard": Command("Create the W&B workspaces.", "dashboard", "DashboardConfig"),
    "doctor": Command("Check that this node can train.", "doctor", "DoctorConfig"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]} (see {self.prog} --help).")


def parse(arguments: Sequence[str]) -> tuple[str, Any]:
    """The command that a command line names, and its options: flags over file over defaults."""
    name = next((name for name in COMMANDS if name.split() == list(arguments[: len(name.split())])), None)
    if name is None:
        typed = " ".join(arguments[: 2 if arguments[:1] == ["shards"] else 1])
        raise UserError(f"There is no command {typed!r}: {nearest(typed, COMMANDS)}")
    options = COMMANDS[name].options_class()
    given, unknown = _parser(name, options).parse_known_args(arguments[len(name.split()) :])
    if unknown:
        flags = [flag(field.name) for field in dataclasses.fields(options)]
        raise UserError(f"{name} does not take {unknown[0]}: {nearest(unknown[0], [*flags, '--config'])}")
    values = vars(given)
    from_file = read_yaml(values.pop("config")) if "config" in values else {}
    return name, from_values(options, from_file | values)


def _parser(name: str, options: type) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=f"embryo-dist {name}",
        description=COMMANDS[name].summary,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE.yaml", help="Options from a file; flags override it."
    )
    hints = typing.get_type_hints(options, include_extras=True)
    for field, description in described_fields(options):
        kinds = list(_alternatives(hints[field.name]))
        origins = [typing.get_origin(kind) for kind in kinds]
        if dict in origins:  # Mappings come from the file alone.
            continue
        words = [
            str(word)
            for kind in kinds
            if typing.get_origin(kind) is Literal
            for word in typing.get_args(kind)
        ]
        if (
            all(field.default is not blank for blank in (dataclasses.MISSING, None, False))
            and field.default != ()
        ):
            shown = " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
            description += f" Default: {shown}."
        how: dict[str, Any] = {"help": description.replace("%", "%%")}
        if POSITIONAL in getattr(hints[field.name], "__metadata__", ()):
            parser.add_argument(field.name, nargs="*" if tuple in origins else "?", **how)
        elif bool in kinds:
            parser.add_argument(flag(field.name), action=argparse.BooleanOptionalAction, **how)
        else:
            metavar = "|".join(["N"] * (int in kinds) + words) if words else field.name.upper()
            parser.add_argument(
                flag(field.name), nargs="+" if tuple in origins else None, metavar=metavar, **how
            )
    return parser


def described_fields(options: type) -> list[tuple[dataclasses.Field[Any], str]]:
    """Each field with its docstring, a class's own fields before those that it inherits."""
    described: dict[str, str] = {}
    for cls in filter(dataclasses.is_dataclass, options.__mro__):
        (definition,) = ast.parse(inspect.getsource(cls)).body
        for line, below in itertools.pairwise([*getattr(definition, "body", ()), None]):
            if isinstance(line, ast.AnnAssign):
                text = ast.literal_eval(below.value) if isinstance(below, ast.Expr) else ""
                described.setdefault(ast.unparse(line.target), " ".join(text.split()))
    fields = {field.name: field for field in dataclasses.fields(options)}
    return [(fields[name], text) for name, text in described.items()]


def _alternatives(hint: Any) -> Iterator[Any]:
    """The types that a hint allows, with unions and annotations taken apart."""
    if typing.get_origin(hint) is typing.Annotated:
        yield from _alternatives(typing.get_args(hint)[0])
    elif typing.get_origin(hint) in (typing.Union, types.UnionType):
        for member in typing.get_args(hint):
            yield from _alternatives(member)
    else:
        yield hint
