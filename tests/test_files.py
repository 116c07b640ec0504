import errno
import fcntl
import os

import pytest

from embryo_dist.errors import UserError
from embryo_dist.files import is_locked, locked


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gets_one_sentence(code, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(UserError, match=r"has no flock.*choose an --out on another"), locked(tmp_path):
        pytest.fail("the folder was used without a lock")


def test_a_job_waits_for_one_who_looks_at_its_lock_but_not_for_another_job(tmp_path, monkeypatch):
    assert not is_locked(tmp_path) and not list(tmp_path.iterdir())
    with (tmp_path / ".lock").open("w+") as looking:
        fcntl.flock(looking, fcntl.LOCK_SH)
        monkeypatch.setattr("embryo_dist.files.time.sleep", lambda _: looking.close())
        with locked(tmp_path):
            assert looking.closed and is_locked(tmp_path)
            with pytest.raises(UserError, match="Another job"), locked(tmp_path):
                pytest.fail("two jobs had the folder")
    assert not is_locked(tmp_path)
