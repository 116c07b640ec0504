"""Options of `submit` and `doctor`, and the profile of a site."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated

from pydantic import NonNegativeInt, PositiveInt

from embryo_dist.config.schema import POSITIONAL, flag, read_yaml, record
from embryo_dist.errors import UserError

_NAME = r"[\w.,+-]+", "a name, with no space or quote"
_FORMS = {
    "memory": (r"\d+[KMGT]B?|0", "a whole number with its unit, as in 64G, or 0 for all of it"),
    "time": (r"(\d+-)?\d+(:\d+){0,2}", "a Slurm time, as in 12:00:00 or 2-00:00:00"),
    "partition": _NAME,
    "account": _NAME,
    "qos": _NAME,
    "gpu_type": _NAME,
}


@record
class Profile:
    """What a job asks of a site. Whatever is left out, but for the CPUs, is Slurm's own default."""

    nodes: PositiveInt | None = None
    """How many nodes. Default: one."""
    gpus: NonNegativeInt | None = None
    """GPUs on each node."""
    gpu_type: str | None = None
    """The kind of GPU, as `sinfo -o %G` names it."""
    cpus: PositiveInt | None = None
    """CPUs on each node."""
    cpus_per_gpu: PositiveInt | None = None
    """CPUs for each GPU, where --cpus is not given. Default: two."""
    memory: str | None = None
    """Memory on each node, as in 64G."""
    partition: str | None = None
    """The Slurm partition."""
    account: str | None = None
    """The account to charge."""
    qos: str | None = None
    """The quality of service."""
    time: str | None = None
    """The time limit, as in 12:00:00. A training job that reaches it requeues itself."""
    modules: tuple[str, ...] | None = None
    """Environment modules to load."""
    container: str | None = None
    """Run in this image: a .sif file through Apptainer, anything else through Pyxis."""
    mounts: tuple[str, ...] | None = None
    """Folders to show in the container, besides those that the command names."""
    environment: dict[str, str] | None = None
    """Environment variables of the job."""
    sbatch: dict[str, str | bool] | None = None
    """Any other options of sbatch, by their long names."""

    def __post_init__(self) -> None:
        for name, (form, wanted) in _FORMS.items():
            value = getattr(self, name)
            if value is not None and not re.fullmatch(form, value, re.IGNORECASE):
                raise UserError(f"{flag(name)} cannot be {value!r}: it should be {wanted}.")
        for names, form in (self.environment, r"[A-Za-z_]\w*"), (self.sbatch, r"[a-z][a-z-]*"):
            for name in names or ():
                if not re.fullmatch(form, name):
                    raise UserError(
                        f"{name!r} cannot name a variable or an sbatch option: write the bare name."
                    )

    @property
    def seconds(self) -> int | None:
        """The time limit. A lone number, or the first of two, is minutes; after days, it is hours."""
        if self.time is None:
            return None
        days, _, clock = self.time.rpartition("-")
        parts = [int(part) for part in clock.split(":")]
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


@record
class SubmitConfig(Profile):
    command: Annotated[tuple[str, ...], POSITIONAL] = ()
    """After `--`: the command to run, as you would give it to embryo-dist."""
    cluster: Path | None = None
    """A site's profile, such as cluster/dgx-h100.yaml. Flags override it."""
    wait: bool = False
    """Follow the job's log, and exit with its status."""
    dry_run: bool = False
    """Print the job script, and queue nothing."""

    def profile(self) -> Profile:
        flags = {field.name: getattr(self, field.name) for field in dataclasses.fields(Profile)}
        given = {name: value for name, value in flags.items() if value is not None}
        site = read_yaml(self.cluster) if self.cluster else {}
        return Profile(**site | ({"cpus": None} if self.cpus_per_gpu else {}) | given)


@record
class DoctorConfig:
    devices: PositiveInt | None = None
    """Ranks to test a collective and a training on. Default: one for each visible GPU, or two on CPU."""
