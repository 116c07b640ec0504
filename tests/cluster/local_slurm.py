"""A real Slurm of two nodes on this machine, each with the size of a DGX and stand-in GPUs."""

import contextlib
import os
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from embryo_dist.cluster.slurm import ENDED
from tests.cluster.isolation import require_isolation, wait_for

NODES = ("alpha", "beta")
CPUS = 112


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def job_field(job, name):
    return ask("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}")


def tasks_of(job):
    """srun's tasks, without their children: all that proctrack/cgroup, Slurm's default, would signal."""
    tasks = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            variables = process.environ()
            ours = variables.get("SLURM_CONF") == os.environ["SLURM_CONF"] and "SLURM_STEP_ID" in variables
            if ours and (variables["SLURM_JOB_ID"], variables["SLURM_TASK_PID"]) == (
                str(job),
                str(process.pid),
            ):
                tasks.append(process)
    assert tasks
    return tasks


def wait_for_end(job):
    wait_for(lambda: job_field(job, "State") in ENDED)
    return job_field(job, "State")


@contextlib.contextmanager
def running_slurm():
    """Jobs in the partition `urgent` pre-empt those in `main`, which are requeued, and in `grace`."""
    require_isolation("slurmctld", "slurmd", "munged")
    with (
        tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp", ignore_cleanup_errors=True) as name,
        pytest.MonkeyPatch.context() as patch,
        contextlib.ExitStack() as daemons,
    ):
        home = Path(name)
        patch.setenv("SLURM_CONF", str(_configure(home)))

        def start(*command):
            daemon = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            daemons.callback(daemon.wait)
            daemons.callback(daemon.terminate)

        files = [
            f"--{kind}={home / 'munge'}.{kind}" for kind in ("socket", "key-file", "pid-file", "seed-file")
        ]
        start("munged", "--foreground", "--force", "--origin=127.0.0.1", *files)
        wait_for((home / "munge.socket").exists)
        start("slurmctld", "-D", "-c")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        idle = ["sinfo", "--noheader", "--partition=main", "--states=idle", "--format=%D"]
        wait_for(lambda: subprocess.run(idle, capture_output=True, text=True).stdout.strip() == "2", 120)
        try:
            yield home
        finally:
            if jobs := ask("squeue", "--noheader", "--format=%i").split():
                ask("scancel", *jobs)
            wait_for(lambda: not ask("squeue", "--noheader"))


def _configure(home):
    key = home / "munge.key-file"
    key.touch(0o600)
    key.write_bytes(os.urandom(256))
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        control, *ports = (each.getsockname()[1] for each in sockets)
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": control,
        "SlurmUser": "root",
        "AuthInfo": f"socket={home}/munge.socket,cred_expire=5",  # A requeued job waits this long.
        "StateSaveLocation": home,
        "SlurmdSpoolDir": home / "%n",
        "SlurmctldPidFile": home / "control.pid",
        "SlurmdPidFile": home / "%n.pid",
        "SlurmctldLogFile": home / "control.log",
        "SlurmdLogFile": home / "%n.log",
        "MailProg": "/bin/true",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        "MessageTimeout": 60,
        "MinJobAge": 3600,
        "ReturnToService": 2,
        "GresTypes": "gpu",
    }
    lines, devices = [f"{name}={value}" for name, value in settings.items()], []
    for node, port in zip(NODES, ports, strict=True):
        (home / node).mkdir()
        lines.append(
            f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} "
            f"CPUs={CPUS} RealMemory=1000000 Gres=gpu:8"
        )
        for index in range(8):
            os.mknod(home / f"{node}-gpu{index}", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
        devices.append(f"NodeName={node} Name=gpu File={home}/{node}-gpu[0-7]")
    lines += [
        "PartitionName=main Nodes=ALL Default=YES",
        "PartitionName=grace Nodes=ALL GraceTime=300 PreemptMode=CANCEL",
        "PartitionName=urgent Nodes=ALL PriorityTier=2",
    ]
    (home / "gres.conf").write_text("\n".join(devices) + "\n")
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (home / "slurm.conf").write_text("\n".join(lines) + "\n")
    return home / "slurm.conf"
