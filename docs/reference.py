"""Write reference.md from the options' dataclasses: make docs"""

from pathlib import Path

from embryo_dist import TrainConfig
from embryo_dist.config.commands import COMMANDS
from embryo_dist.config.describing import describe
from embryo_dist.config.schema import flag

PAGE = Path(__file__).with_suffix(".md")
OPENING = """\
# Reference

<!-- `make docs` writes this page from the dataclasses in embryo_dist/config. -->

Each option is a flag (`--batch-size 32`), a key in a `--config` file (`batch_size: 32`), and an argument
of the command's class in Python (`batch_size=32`). Flags override the file, and paths are relative to the
working folder. An option shown with a colon is a mapping, which only a file or Python can give.
In Python, `read_yaml(FILE)` gives the options of a file as a dict.

A mistake ends a command with one sentence and status 1; in Python it raises `embryo_dist.UserError`.
Status 75 means that a signal stopped the work after it was saved.
"""


def spelling(option):
    takes = option.takes + " ..." * option.many
    return {
        "positional": takes,
        "switch": f"--[no-]{flag(option.name)[2:]}",
        "flag": f"{flag(option.name)} {takes}",
        "mapping": f"{option.name}:",
    }[option.form]


def section(name, command):
    options = describe(cls := command.options_class())
    opening = f"{command.summary} In Python: `{command.function}({command.options}(...))`."
    if cls is not TrainConfig and issubclass(cls, TrainConfig):
        options = [option for option in options if option not in describe(TrainConfig)]
        opening += " It also takes every option of [train](#train)."
    rows = [(f"`{spelling(option)}`", option.help + " Required." * option.required) for option in options]
    table = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n" for row in rows)
    return f"## {name}\n\n{opening}\n\n| Option | Meaning |\n|---|---|\n{''.join(table)}"


def text():
    return "\n".join([OPENING, *(section(name, command) for name, command in COMMANDS.items())])


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
