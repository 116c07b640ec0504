"""The ways a command ends early without a traceback."""

from typing import Any


class UserError(Exception):
    """Something the user can fix, said in one sentence that names the cause and the fix."""

    exit_status = 1


class Interrupted(UserError):
    """A signal stopped the work after it was saved: the same command carries on from there."""

    exit_status = 75  # EX_TEMPFAIL, on which a Slurm job may requeue itself


class Stalled(UserError):
    """A rank made no progress, so all were ended. The same command resumes from the last checkpoint."""

    exit_status = Interrupted.exit_status


class PeerLost(UserError):
    """A collective broke because another rank had ended. That rank's own error is the cause."""


class FastPathFailed(UserError):
    """An error may have left the GPU or DDP in any state: only new ranks can go on, with `option` changed."""

    def __init__(self, message: str, option: str, value: Any) -> None:
        super().__init__(message, option, value)
        self.option, self.value = option, value

    def __str__(self) -> str:
        return str(self.args[0])


def first_error(error: BaseException) -> BaseException:
    """The error that came first, of those that were raised while handling one another."""
    return first_error(error.__context__) if error.__context__ else error


def in_a_line(error: BaseException) -> str:
    """Another library's error, short enough to stand in a sentence of ours."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300].rstrip(".: ")
