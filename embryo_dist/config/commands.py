"""The commands, and the command line that their options imply."""

import argparse
import dataclasses
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from embryo_dist.config.describing import Option, describe
from embryo_dist.config.schema import flag, nearest, read_yaml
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
    "crossval": Command("Cross-validate a model over folds of patients.", "crossval", "CrossvalConfig"),
    "evaluate": Command("Report on runs, on their own shards or others.", "evaluate", "EvaluateConfig"),
    "predict": Command("Score and rank embryos from raw frames.", "predict", "PredictConfig"),
    "embed": Command("Write an encoder's features of every sample.", "embed", "EmbedConfig"),
    "export": Command("Write a model as ONNX, or its bare encoder.", "export", "ExportConfig"),
    "sweep": Command("Search training options with Ray Tune.", "sweep", "SweepConfig"),
    "study": Command("Repeat a set of runs over seeds and tabulate them.", "study", "StudyConfig"),
    "runs": Command("List the runs under a folder, with their state and scores.", "list_runs", "RunsConfig"),
    "compare": Command("Show what two models each rely on.", "compare", "CompareConfig"),
    "submit": Command("Run any other command as a Slurm job.", "submit", "SubmitConfig"),
    "dashboard": Command("Create the W&B workspaces.", "dashboard", "DashboardConfig"),
    "recipes": Command("Copy out the shipped recipes, to edit them.", "copy_recipes", "RecipesConfig"),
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
    described = describe(options)
    given, unknown = _parser(name, described).parse_known_args(arguments[len(name.split()) :])
    values = vars(given)
    from_file = read_yaml(values.pop("config")) if "config" in values else {}
    if strays := [*unknown, *(key for key in from_file if key not in _names(name))]:
        raise UserError(_about(strays[0], name, flagged=bool(unknown)))
    for option in described:
        if option.form == "positional" and option.required and option.name not in from_file | values:
            raise UserError(f"{name} needs {option.takes}. {option.help}")
    return name, options(**from_file | values)


def _names(command: str) -> list[str]:
    return [field.name for field in dataclasses.fields(COMMANDS[command].options_class())]


def _about(stray: str, command: str, *, flagged: bool) -> str:
    """Why `command` takes no such word on its command line, or no such key in its file."""
    if flagged and not stray.startswith("-"):
        return f"{command} has no place for {stray!r}: see embryo-dist {command} --help."
    key = stray.lstrip("-").partition("=")[0].replace("-", "_")
    if key in _names(command):
        return f"{key} is not a flag: see embryo-dist {command} --help for how to give it."
    if owners := [other for other in COMMANDS if key in _names(other)]:
        fix = "put `--` before the command to run" if command == "submit" else "leave it out"
        return f"{stray} is an option of {' and of '.join(owners[:2])}, not of {command}: {fix}."
    known = [*_names(command), "config"]
    return f"{command} does not take {stray}: {nearest(key, known, flag if flagged else str)}"


def _parser(name: str, described: list[Option]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=f"embryo-dist {name}",
        description=COMMANDS[name].summary,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE.yaml", help="Options from a file; flags override it."
    )
    for option in described:
        how: dict[str, Any] = {"help": option.help.replace("%", "%%") + " Required." * option.required}
        if option.form == "positional":
            parser.add_argument(option.name, nargs="*" if option.many else "?", metavar=option.takes, **how)
        elif option.form == "switch":
            parser.add_argument(flag(option.name), action=argparse.BooleanOptionalAction, **how)
        elif option.form == "flag":
            how |= {"nargs": "+", "action": "extend"} if option.many else {}
            parser.add_argument(flag(option.name), metavar=option.takes, **how)
    return parser
