"""The two ways a command ends early without a traceback."""


class UserError(Exception):
    """Something the user can mend, said in one sentence that names the cause and the mend."""

    exit_status = 1


class Interrupted(UserError):
    """A signal stopped the work after it was saved: the same command carries on from there."""

    exit_status = 75  # EX_TEMPFAIL, on which a Slurm job may requeue itself
