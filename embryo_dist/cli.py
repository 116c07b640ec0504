"""The `embryo-dist` command."""

import sys
from collections.abc import Sequence

import embryo_dist
from embryo_dist import importing
from embryo_dist.config.commands import COMMANDS, parse
from embryo_dist.errors import UserError


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments in ([], ["-h"], ["--help"], ["shards"], ["shards", "-h"], ["shards", "--help"]):
        print(_overview())
        return 0
    if arguments == ["--version"]:
        print(f"embryo-dist {embryo_dist.__version__}")
        return 0
    try:
        name, options = parse(arguments)
        from embryo_dist.terminal import waiting  # Not sooner: `--help` would wait for it.

        with waiting("starting"), importing.for_good():
            command = getattr(embryo_dist, COMMANDS[name].function)
        command(options)
    except UserError as error:
        print(f"embryo-dist: {error}", file=sys.stderr)
        return error.exit_status
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        print(f"embryo-dist: {cause}.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _overview() -> str:
    commands = "\n".join(f"  {name:17}{command.summary}" for name, command in COMMANDS.items())
    return (
        f"usage: embryo-dist COMMAND [options]\n\n{embryo_dist.__doc__}\n\n{commands}\n\n"
        "embryo-dist COMMAND --help lists a command's options."
    )
