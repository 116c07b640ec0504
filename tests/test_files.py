import errno
import os

import pytest

from embryo_dist.errors import UserError
from embryo_dist.files import locked


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gets_one_sentence(code, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(UserError, match=r"has no flock.*choose an --out on another"), locked(tmp_path):
        pytest.fail("the folder was used without a lock")
