"""The sbatch script of a job. It holds all that the job needs, so that later edits cannot reach it."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import jinja2
from huggingface_hub.constants import HF_HUB_CACHE

from embryo_dist.config.cluster import Profile
from embryo_dist.config.schema import to_values, to_yaml
from embryo_dist.config.training import TrainConfig
from embryo_dist.errors import UserError
from embryo_dist.files import cache_folder

NOTICE_SECONDS = 180  # Slurm may send the signal up to a minute earlier still.
MOST_REQUEUES = 100
CPUS_A_GPU = 2  # Slurm's own default is one CPU, for all the ranks together.
CACHES = {
    "EMBRYO_DIST_CACHE": "",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "CUDA_CACHE_PATH": "cuda",
    "MPLCONFIGDIR": "matplotlib",
    "XDG_CACHE_HOME": "other",
}
"""A container may have no root or home that can be written, so these go under our cache, which is mounted."""


def log_folder(options: object) -> Path:
    return (options.out if isinstance(options, TrainConfig) else Path.cwd()) / "slurm"


def job_script(name: str, options: object, profile: Profile) -> str:
    resumes = isinstance(options, TrainConfig)
    logs = log_folder(options)
    if "\\" in str(logs):
        raise UserError(f"Slurm cannot write a log under {logs}: choose a folder with no backslash.")
    cpus = profile.cpus or (profile.cpus_per_gpu or CPUS_A_GPU) * (profile.gpus or 0)
    gres = ":".join(filter(None, ["gpu", profile.gpu_type, str(profile.gpus)]))
    notice = min(NOTICE_SECONDS, (profile.seconds or 4 * NOTICE_SECONDS) // 4)
    requests = {
        "job-name": f"embryo-dist-{name.replace(' ', '-')}",
        "nodes": profile.nodes or 1,
        "ntasks-per-node": 1,
        "gres": profile.gpus and gres,
        "cpus-per-task": cpus,
        "mem": profile.memory,
        "partition": profile.partition,
        "account": profile.account,
        "qos": profile.qos,
        "time": profile.time,
        "output": f"{str(logs).replace('%', '%%')}/%j.log",
        "open-mode": "append",
        "requeue": resumes,
        "signal": resumes and f"USR1@{notice}",
    } | (profile.sbatch or {})

    # Since Slurm 22.05, srun does not inherit the job's CPU count.
    srun = ["--kill-on-bad-exit", "--export=ALL", *([f"--cpus-per-task={cpus}"] if cpus else [])]
    python = [sys.executable]
    environment = {"PYTHONUNBUFFERED": "1"}
    caches = cache_folder().absolute() if profile.container else None
    if profile.container and caches:
        mounts = list(dict.fromkeys(_mounts(options, profile, caches)))
        environment |= {name: str(caches / folder) for name, folder in CACHES.items()}
        environment["HF_HUB_CACHE"] = HF_HUB_CACHE
        python = ["python"]
        if profile.container.endswith(".sif"):
            gpus = ["--nv"] if profile.gpus else []
            python = ["apptainer", "exec", *gpus, f"--bind={','.join(mounts)}", profile.container, *python]
        else:
            srun += [
                f"--container-image={profile.container}",
                f"--container-mounts={','.join(f'{folder}:{folder}' for folder in mounts)}",
                f"--container-workdir={Path.cwd()}",
            ]

    templates = jinja2.Environment(
        trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    templates.filters.update(word=lambda value: shlex.quote(str(value)), words=shlex.join)
    return templates.from_string(Path(__file__).with_name("job.sh").read_text()).render(
        directives=[_directive(option, value) for option, value in requests.items() if value],
        modules=profile.modules,
        environment=environment | (profile.environment or {}),
        caches=caches,
        logs=logs,
        options=to_yaml(options),
        srun=srun,
        command=[*python, "-m", "embryo_dist", *name.split()],
        resumes=resumes,
        most_requeues=MOST_REQUEUES,
    )


def _directive(option: str, value: object) -> str:
    """sbatch reads these lines itself: a backslash escapes, and quotes group."""
    if value is True:
        return f"--{option}"
    text = str(value)
    if not text.isprintable():
        raise UserError(
            f"Slurm's --{option} cannot be {text!r}: take the line break or control character out."
        )
    if re.search(r"""[\s"'#\\]""", text):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"--{option}={text}"


def _mounts(options: object, profile: Profile, caches: Path) -> Iterator[str]:
    """The working folder, the caches, and the folder of each path among the options."""
    values = [
        value
        for option in to_values(options).values()
        for value in (option if isinstance(option, list) else [option])
        if isinstance(value, str) and value.startswith("/")
    ]
    weights = [HF_HUB_CACHE] if Path(HF_HUB_CACHE).is_dir() else []
    for named in [os.getcwd(), str(caches), *weights, *values, *(profile.mounts or ())]:
        path = Path(named).absolute()
        made = path == caches or (isinstance(options, TrainConfig) and path == options.out)
        folder = str(path if made else next(place for place in (path, *path.parents) if place.is_dir()))
        if re.search("[,:]", folder):
            raise UserError(f"A container cannot mount {folder}: rename it without commas or colons.")
        if folder != "/":  # It would hide the image.
            yield folder
