import re
from pathlib import Path

import pytest

from embryo_dist import DoctorConfig, UserError, doctor


@pytest.fixture(autouse=True)
def _unconfigured_slurm(monkeypatch, tmp_path):
    """Stand-ins for Slurm's commands, which leave a mark when run, on a machine with no slurm.conf."""
    (programs := tmp_path / "bin").mkdir()
    for name in ("sbatch", "sinfo"):
        (programs / name).write_text('#!/bin/sh\ntouch "$0.ran"; echo main')
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs), prepend=":")
    for name in ("SLURM_CONF", "SLURM_CONF_SERVER"):
        monkeypatch.delenv(name, raising=False)
    is_file = Path.is_file
    monkeypatch.setattr(Path, "is_file", lambda path: path.name != "slurm.conf" and is_file(path))


def test_a_working_node_passes_after_a_real_collective(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    findings = doctor(DoctorConfig(devices=2))
    found = {finding.subject: finding for finding in findings}
    assert found["collective"].detail == "all-reduce over gloo, world size 2"
    assert (found["compiler"].verdict, found["Slurm"].verdict, found["W&B"].verdict) == ("note", "note", "ok")
    assert "install g++" in found["compiler"].detail
    trained = [finding.detail for finding in findings if finding.subject == "training"]
    assert len(trained) == 2
    assert re.match(r"[1-9][\d,]* views a second on 1 CPU rank \(", trained[0])
    assert re.match(r"[1-9][\d,]* views a second on 2 CPU ranks, [\d.]+ times one", trained[1])
    printed = capfd.readouterr()
    verdicts = [line.split()[0] for line in printed.out.splitlines() if line != "starting 2 ranks"]
    assert (verdicts, printed.err) == ([finding.verdict for finding in findings], "")
    assert "0" * 40 not in printed.out
    assert not list(tmp_path.glob("bin/*.ran"))  # It would have asked DNS for a controller.


def test_a_broken_network_fails_with_its_fix(monkeypatch, capfd):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    monkeypatch.setenv("SLURM_CONF", "slurm.conf")
    with pytest.raises(UserError, match="fixed: collective"):
        doctor(DoctorConfig(devices=1))
    printed = capfd.readouterr().out
    assert "partitions main" in printed
    (line,) = (line for line in printed.splitlines() if line.startswith("FAIL"))
    assert "nowhere0" in line
    assert "GLOO_SOCKET_IFNAME" in line


def test_a_training_that_fails_is_a_failure_with_its_cause(monkeypatch, capfd):
    monkeypatch.setattr("embryo_dist.cluster.doctor.workload", lambda _: ("inception_v3", 16))
    with pytest.raises(UserError, match="fixed: training"):
        doctor(DoctorConfig(devices=1))
    assert "FAIL  training       on 1 CPU rank: inception_v3 does not run on 16 px" in capfd.readouterr().out
