import shutil

import pytest

from embryo_dist import DoctorConfig, UserError, doctor


@pytest.fixture(autouse=True)
def _without_slurm(monkeypatch):
    """A Slurm client with no configuration would ask DNS for one."""
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **how: None if name == "sbatch" else which(name, **how))


def test_a_working_node_passes_after_a_real_collective(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    found = {finding.subject: finding for finding in doctor(DoctorConfig(devices=2))}
    assert found["collective"].detail == "all-reduce over gloo, world size 2"
    assert (found["compiler"].verdict, found["Slurm"].verdict, found["W&B"].verdict) == ("note", "note", "ok")
    assert "--compile never" in found["compiler"].detail
    printed = capfd.readouterr()
    assert (len(printed.out.splitlines()), printed.err) == (len(found), "")
    assert "0" * 40 not in printed.out


def test_a_broken_network_fails_with_its_mend(monkeypatch, capfd):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    with pytest.raises(UserError, match="mended: collective"):
        doctor(DoctorConfig(devices=1))
    (line,) = (line for line in capfd.readouterr().out.splitlines() if line.startswith("FAIL"))
    assert "nowhere0" in line
    assert "GLOO_SOCKET_IFNAME" in line
