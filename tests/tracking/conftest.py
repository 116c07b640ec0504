import os
import socket

import pytest

from embryo_dist.tracking.wandb_run import end_writers
from tests.tracking.wandb_server import serving


@pytest.fixture
def no_account(tmp_path, monkeypatch):
    """A new W&B process with no key, whose server is a closed port on loopback."""
    end_writers()
    for name in [name for name in os.environ if name.startswith("WANDB_") or name == "NETRC"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield
    end_writers()


@pytest.fixture
def dead_network(no_account, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)


@pytest.fixture
def server(dead_network, monkeypatch):
    with serving() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        yield server
        end_writers()
