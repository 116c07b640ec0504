"""`tracked` around made-up metrics, with the real W&B library behind it."""

import json
import subprocess
import sys
import time

import psutil
import pytest

from embryo_dist.config.training import TrainConfig
from embryo_dist.runs import Run
from embryo_dist.tracking import wandb_run
from embryo_dist.tracking.wandb_run import tracked
from tests.tracking.offline import attempts


def options(folder, **more):
    return TrainConfig(data=folder / "shards", out=folder / "run", backbone="cbr-tiny", **more)


def steps(config, first, last):
    """An attempt that resumes before step `first`, and keeps metrics.jsonl as training does."""
    config.out.mkdir(exist_ok=True)
    lines = [{"step": step, "loss": 1 / step, "spread": None} for step in range(1, last + 1)]
    for count in range(first, last + 1):
        Run(config.out).metrics_file.write_text("".join(json.dumps(line) + "\n" for line in lines[:count]))
        yield lines[count - 1]


def track(config, first, last):
    return [line["step"] for line in tracked(steps(config, first, last), config)]


def writers():
    return [
        child for child in psutil.Process().children() if "embryo_dist.tracking.writer" in child.cmdline()
    ]


def test_offline_attempts_share_a_group_and_the_newest_has_every_point(tmp_path, capsys):
    config = options(tmp_path)
    assert track(config, 1, 12) == list(range(1, 13))
    assert track(config, 11, 15) == list(range(11, 16))
    first, second = attempts(config.out)
    assert first.series("step") == list(range(1, 13))
    assert second.series("loss") == [1 / step for step in range(1, 16)]
    assert first.run["run_group"] == second.run["run_group"]
    assert first.run["run_id"] != second.run["run_id"]
    assert (first.exit_code, second.exit_code) == (0, 0)
    assert "wandb sync" in capsys.readouterr().out


def test_trials_are_grouped_with_their_options_as_columns_and_share_one_writer(tmp_path):
    serving = set()
    for temperature in (0.05, 0.5):
        (folder := tmp_path / str(temperature)).mkdir()
        config = options(folder, temperature=temperature, wandb_group="sweep-1")
        track(config, 1, 2)
        (attempt,) = attempts(config.out)
        assert (attempt.run["run_group"], attempt.config["temperature"]) == ("sweep-1", temperature)
        serving |= {writer.pid for writer in writers()}
    assert len(serving) == 1


def test_closing_early_ends_training_and_the_run(tmp_path):
    config = options(tmp_path)
    source = steps(config, 1, 100)
    lines = tracked(source, config)
    next(lines), next(lines)
    lines.close()
    assert next(source, "closed") == "closed"
    (attempt,) = attempts(config.out)
    assert (attempt.series("step"), attempt.exit_code) == ([1, 2], 0)


def test_a_failure_of_training_is_raised_and_marks_the_run(tmp_path):
    config = options(tmp_path)

    def failing(last):
        yield from steps(config, 1, last)
        raise MemoryError

    with pytest.raises(MemoryError):
        list(tracked(failing(0), config))
    assert not list(config.out.iterdir())  # The folder might have been another job's.
    with pytest.raises(MemoryError):
        list(tracked(failing(2), config))
    assert [attempt.exit_code for attempt in attempts(config.out)] == [1]


def test_killed_training_leaves_a_whole_run_and_no_process(tmp_path):
    script = (
        "import pathlib, sys; from tests.tracking.test_wandb_run import *\n"
        "config = options(pathlib.Path(sys.argv[1]))\n"
        "for line in tracked(steps(config, 1, 3), config):\n"
        "    if line['step'] == 3: sys.stdin.read()"
    )
    command = [sys.executable, "-u", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as training:
        assert b"offline" in training.stdout.readline()
        descendants = psutil.Process(training.pid).children(recursive=True)
        training.kill()

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert len(descendants) == 2  # The writer and W&B's own service.
    while any(map(alive, descendants)):
        time.sleep(0.05)
    (attempt,) = attempts(tmp_path / "run")
    assert (attempt.series("step"), attempt.exit_code) == ([1, 2, 3], 1)


def test_online_attempts_continue_one_run_and_make_up_for_lost_points(tmp_path, server):
    config = options(tmp_path, wandb="online")
    track(config, 1, 12)
    track(config, 11, 14)
    list(steps(config, 15, 17))  # An attempt that W&B never heard from.
    track(config, 18, 20)
    (run,) = server.files
    history = server.history(run)
    assert {row["step"]: row["loss"] for row in history} == {step: 1 / step for step in range(1, 21)}
    assert [row["_step"] for row in history] == list(range(len(history)))
    assert [row["step"] for row in history].count(5) == 1
    assert tmp_path.name.encode() not in server.received


@pytest.mark.slow
def test_an_offline_run_can_be_uploaded_later(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    config = options(tmp_path)
    track(config, 1, 3)
    folders = [folder.relative_to(config.out) for folder in config.out.glob("wandb/offline-run-*")]
    subprocess.run([sys.executable, "-m", "wandb", "sync", *folders], cwd=config.out, check=True)
    (run,) = server.files
    assert [row["loss"] for row in server.history(run)] == [1, 1 / 2, 1 / 3]
    assert tmp_path.name.encode() not in server.received


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [("no_account", "(no api key"), pytest.param("dead_network", "(", marks=pytest.mark.slow)],
)
def test_online_trouble_costs_one_line_and_falls_back_to_offline(tmp_path, trouble, cause, request, capfd):
    request.getfixturevalue(trouble)
    config = options(tmp_path, wandb="online")
    assert track(config, 1, 3) == [1, 2, 3]
    out, err = capfd.readouterr()
    assert (out.count("\n"), err) == (1, "")
    assert "offline" in out and cause in out.lower()
    assert attempts(config.out)[-1].series("step") == [1, 2, 3]


def test_a_broken_install_costs_one_line(tmp_path, no_account, monkeypatch, capfd):
    (tmp_path / "wandb.py").write_text("raise ModuleNotFoundError('No module named wandb')")
    monkeypatch.syspath_prepend(tmp_path)
    assert track(options(tmp_path), 1, 3) == [1, 2, 3]
    (line,) = capfd.readouterr().out.splitlines()
    assert "No module named wandb" in line


@pytest.mark.parametrize("fate", ["kill", "suspend"])
def test_a_writer_that_dies_or_hangs_costs_one_line(tmp_path, no_account, monkeypatch, capfd, fate):
    monkeypatch.setattr(wandb_run, "SECONDS_TO_CLOSE", 0.1)
    config = options(tmp_path)

    def long_training():
        getattr(*writers(), fate)()
        yield from ({"step": step, "loss": 1.0} for step in range(10_000))  # More than a pipe holds.

    assert len(list(tracked(long_training(), config))) == 10_000
    assert "incomplete" in capfd.readouterr().out
    assert not writers()


def test_disabled_starts_nothing(tmp_path, no_account):
    config = options(tmp_path, wandb="disabled")
    assert track(config, 1, 3) == [1, 2, 3]
    assert not writers() and not (config.out / "wandb").exists()
