"""The job script on a real Slurm. A few lines of shell stand in for the command."""

import shutil
import signal
import sys

import pytest
import yaml

from embryo_dist.cluster import slurm
from embryo_dist.cluster.script import job_script
from embryo_dist.config.cluster import Profile, SubmitConfig
from embryo_dist.config.schema import RECIPES
from embryo_dist.config.training import TrainConfig
from embryo_dist.errors import UserError
from tests.cluster.isolation import wait_for
from tests.cluster.local_slurm import CPUS, ask, job_field, running_slurm, tasks_of, wait_for_end

AWKWARD = """it's a "run" $(touch here) `id` #1 100%j é"""

STAND_IN = """#!/bin/bash
out=$(dirname "$(dirname "${@: -1}")")
echo "node $NODE_RANK of $NNODES meets at $MASTER_ADDR:$MASTER_PORT with GPUs $CUDA_VISIBLE_DEVICES and $NOTE"
echo "CPUs $SLURM_CPUS_ON_NODE, rank ${RANK-none} of ${WORLD_SIZE-none}, local ${LOCAL_RANK-none}"
[[ -n $STATUS ]] && exit $STATUS
[[ -n $SLURM_RESTART_COUNT ]] && exit 0
# The first node is slow to save, and must be given the time.
trap '((NODE_RANK)) || sleep 1; touch "$out/saved-$NODE_RANK"; exit 75' USR1 TERM
[[ -n $DEAF ]] && trap '' USR1 TERM
touch "$out/running-$NODE_RANK"
[[ -n $ENDS && $NODE_RANK == 0 ]] && until [[ -e $out/running-1 ]]; do sleep 0.1; done && exit $ENDS
while :; do sleep 0.1; done
"""


@pytest.fixture(scope="module", autouse=True)
def _slurm():
    with running_slurm():
        yield


@pytest.fixture
def start(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text(STAND_IN)
    python.chmod(0o755)
    monkeypatch.chdir(tmp_path)

    def start(name=AWKWARD, **profile):
        options = TrainConfig(data=tmp_path / "shards\n#SBATCH --hold", out=tmp_path / name)
        (options.out / "slurm").mkdir(parents=True)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", str(python))
            script = job_script("train", options, Profile(**profile))
        job = slurm.queue(script)
        return job, options.out, options.out / "slurm" / f"{job}.log"

    return start


def wait_until_running(out, nodes):
    wait_for(lambda: len(list(out.glob("running-*"))) == nodes)


def test_a_signalled_job_saves_and_requeues_and_a_cancelled_one_only_saves(start, tmp_path, capsys):
    profile = {"nodes": 2, "gpus": 1, "cpus": 1, "environment": {"NOTE": AWKWARD}}
    warned, out, log = start(**profile, sbatch={"comment": AWKWARD})
    batch, batch_out, _ = start("batch", nodes=2, cpus=1)
    cancelled, cancelled_out, cancelled_log = start("cancelled", **profile)
    for folder in (out, batch_out, cancelled_out):
        wait_until_running(folder, 2)
    ask("scancel", "--signal=USR1", str(warned))
    ask("scancel", "--batch", "--signal=USR1", str(batch))
    ask("scancel", str(cancelled))

    slurm.follow(warned, log)
    assert wait_for_end(batch) == "COMPLETED"
    with pytest.raises(UserError, match="CANCELLED"):
        slurm.follow(cancelled, cancelled_log)
    assert [job_field(job, "RestartCnt") for job in (warned, batch, cancelled)] == ["1", "1", "0"]
    for folder in (out, batch_out, cancelled_out):
        assert (folder / "saved-0").exists()

    meetings = [line for line in log.read_text().splitlines() if line.startswith("node")]
    assert sorted(line.split()[1] for line in meetings) == ["0", "0", "1", "1"]
    assert all(line.endswith(f"and {AWKWARD}") and " of 2 meets at 127.0.0.1:" in line for line in meetings)
    assert meetings[0].split()[6] not in cancelled_log.read_text()
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("node")][:4] == meetings
    assert job_field(warned, "Comment:200") == AWKWARD
    saved = yaml.safe_load((out / "slurm" / f"{warned}.yaml").read_text())
    assert (saved["out"], saved["data"]) == (str(out), f"{tmp_path}/shards\n#SBATCH --hold")
    assert not (tmp_path / "here").exists()


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM], ids=["USR1", "TERM"])
def test_a_signal_to_the_task_alone_reaches_the_command(start, number):
    job, out, _ = start(nodes=2, cpus=1)
    wait_until_running(out, 2)
    for task in tasks_of(job):
        task.send_signal(number)
    wait_for((out / "saved-0").exists, 30)
    assert wait_for_end(job) == "COMPLETED"
    assert job_field(job, "RestartCnt") == "1"


def test_the_first_node_to_end_decides_whether_the_job_requeues(start):
    stalled, *_ = start("stalled", nodes=2, cpus=1, environment={"ENDS": 75, "DEAF": 1})
    failed, _, log = start("failed", nodes=2, cpus=1, environment={"ENDS": 3})
    assert wait_for_end(stalled) == "COMPLETED"
    with pytest.raises(UserError, match="FAILED") as failure:
        slurm.follow(failed, log)
    assert failure.value.exit_status == 3
    assert [job_field(job, "RestartCnt") for job in (stalled, failed)] == ["1", "0"]


@pytest.mark.parametrize("partition", ["main", "grace"])
def test_a_preempted_job_saves_and_runs_again(start, partition):
    job, out, _ = start(nodes=2, cpus=CPUS, partition=partition)
    wait_until_running(out, 2)
    ask("sbatch", "--partition=urgent", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")
    assert wait_for_end(job) == "COMPLETED"
    assert (out / "saved-0").exists()
    assert job_field(job, "RestartCnt") == "1"


@pytest.mark.slow
def test_a_job_saves_and_requeues_at_its_time_limit(start):
    job, out, _ = start(time="2")
    assert wait_for_end(job) == "COMPLETED"
    assert (out / "saved-0").exists()
    assert job_field(job, "RestartCnt") == "1"


def test_a_failure_is_passed_on_and_not_requeued(start):
    job, _, log = start(gpus=0, environment={"STATUS": 3})
    with pytest.raises(UserError, match="FAILED") as failure:
        slurm.follow(job, log)
    assert failure.value.exit_status == 3
    assert job_field(job, "RestartCnt") == "0"
    assert "with GPUs  and" in log.read_text()


@pytest.mark.parametrize(("printed", "status"), [("3:0", 3), ("0:9", 137), ("0:0", 1)])
def test_a_newer_squeue_prints_the_status_and_the_signal(start, printed, status, tmp_path, monkeypatch):
    job, _, log = start(environment={"STATUS": 3})
    wait_for_end(job)
    (newer := tmp_path / "squeue").write_text(
        f'#!/bin/sh\n{shutil.which("squeue")} "$@" | sed s/768/{printed}/\n'
    )
    newer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(UserError, match="FAILED") as failure:
        slurm.follow(job, log)
    assert failure.value.exit_status == status


def test_neither_the_shell_nor_an_outer_job_overrides_the_request(start, monkeypatch):
    outer = {"SLURM_JOB_ID": "999", "SLURM_MEM_PER_CPU": "100", "SLURM_CPU_BIND": "quiet,mask_cpu:0x8000000"}
    for name, value in (outer | {"SBATCH_PARTITION": "urgent", "SBATCH_TIMELIMIT": "7"}).items():
        monkeypatch.setenv(name, value)
    job, _, log = start(partition="main", time="60", memory="1G", environment={"STATUS": 0})
    assert wait_for_end(job) == "COMPLETED", log.read_text()
    assert (job_field(job, "Partition"), job_field(job, "TimeLimit")) == ("main", "1:00:00")


def test_the_command_gets_cpus_for_each_gpu_and_is_not_taken_for_a_rank(start):
    enroot = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}
    job, _, log = start(gpus=3, environment={"STATUS": 0, **enroot})
    assert wait_for_end(job) == "COMPLETED"
    assert "with GPUs 0,1,2 " in log.read_text()
    assert "CPUs 6, rank none of none, local none" in log.read_text()


def test_slurm_accepts_every_shipped_profile(tmp_path):
    for file in (RECIPES / "cluster").glob("*.yaml"):
        script = job_script(
            "train", TrainConfig(data="a", out=tmp_path), SubmitConfig(cluster=file).profile()
        )
        slurm.ask("sbatch", "--test-only", script=script)
    assert file


def test_what_slurm_refuses_is_one_sentence(start):
    with pytest.raises(UserError, match=r"^Slurm's sbatch says: [^\n]*partition[^\n]*\.$"):
        start(partition="nowhere")
