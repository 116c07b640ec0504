import os

import psutil
import pytest

from embryo_dist.distributed.launch import launch


def fail_on_the_second_rank(folder, world):
    (folder / str(os.getpid())).touch()
    yield {"ranks": world.size}
    world.any_rank(True)
    if world.rank == 1:
        raise FileNotFoundError("the real cause")
    world.any_rank(True)


def test_a_failure_on_one_rank_ends_all_with_its_cause(tmp_path):
    lines = launch(fail_on_the_second_rank, tmp_path, 2)
    with pytest.raises(FileNotFoundError, match="the real cause"):
        assert next(lines) == {"ranks": 2}
        next(lines)
    assert [psutil.pid_exists(int(file.name)) for file in tmp_path.iterdir()] == [False, False]
