"""Real ranks that stall, each in its own way."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import torch

from embryo_dist.distributed import watchdog
from embryo_dist.distributed.collectives import sum_over_ranks
from embryo_dist.distributed.launch import launch
from embryo_dist.errors import Stalled


def steps(plan, world):
    """Some sound steps, in which `plan` says what each rank does instead of its third."""
    watchdog.STOPPING_SECONDS = 1
    for step in range(4):
        yield {"step": step}
        action = plan.get(world.rank) if step == 2 else None
        if action == "sleep":
            time.sleep(10**4)
        elif action:
            os.kill(os.getpid(), {"freeze": signal.SIGSTOP, "die": signal.SIGKILL}[action])
        sum_over_ranks(torch.ones(1))
        world.watchdog.beat(slow=False)


def slow_parts(_, world):
    for _ in ("setting up", "saving"):
        time.sleep(4 * world.is_main)
        world.barrier()
        world.watchdog.beat(slow=False)
        world.watchdog.beat(slow=True)
        yield {}


@pytest.mark.parametrize(("rank", "action"), [(0, "sleep"), (1, "freeze")])
def test_the_rank_that_holds_up_the_others_is_named(rank, action):
    before = psutil.Process().children()
    with pytest.raises(Stalled, match=rf"^Rank {rank} made no progress[^\n]*$") as failure:
        list(launch(steps, {rank: action}, 2, stall_timeout=3))
    assert failure.value.exit_status == 75
    assert set(psutil.Process().children()) <= set(before)


def test_a_node_whose_ranks_are_all_frozen_ends_too(monkeypatch):
    monkeypatch.setattr("embryo_dist.distributed.launch.FROZEN_SECONDS", 4)
    monkeypatch.setattr("embryo_dist.distributed.launch.SECONDS_TO_ANSWER", 0)
    with pytest.raises(Stalled, match=r"^Rank 0 made no progress"):
        list(launch(steps, {0: "freeze"}, 1, grouped=True, stall_timeout=3))


def test_a_stalled_job_obeys_sigterm():
    with pytest.raises(Stalled, match=r"^Rank 1 made no progress"):
        for line in launch(steps, {1: "sleep"}, 2, stall_timeout=10**4):
            if line["step"] == 2:
                os.kill(os.getpid(), signal.SIGTERM)


def test_setting_up_and_saving_may_take_longer():
    assert len(list(launch(slow_parts, None, 2, stall_timeout=2))) == 2


def on_two_nodes(plan, port):
    """What each node's command prints as it fails."""
    script = (
        "from embryo_dist.distributed.launch import launch;"
        "from tests.distributed.test_watchdog import steps;"
        f"list(launch(steps, {plan}, 1, stall_timeout=3))"
    )
    meeting = {
        "NNODES": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    start = partial(subprocess.Popen, [sys.executable, "-c", script], stderr=subprocess.PIPE, text=True)
    nodes = [start(env=os.environ | meeting | {"NODE_RANK": node}) for node in "01"]
    return [node.communicate(timeout=300)[1].splitlines()[-1] for node in nodes]


def test_on_two_nodes_both_name_the_rank(unused_port):
    assert all("Stalled: Rank 1 made no progress" in line for line in on_two_nodes({1: "sleep"}, unused_port))


def test_a_node_that_loses_another_says_so_in_a_sentence(unused_port):
    first, second = on_two_nodes({1: "die"}, unused_port)
    assert "PeerLost: Rank 0 lost its connection" in first and "Rank 1 was ended by SIGKILL" in second
