import pytest

from embryo_dist.reports import report


@pytest.fixture
def no_pages(monkeypatch):
    """Drawing is most of a small cross-validation's time."""
    monkeypatch.setattr(report, "_draw", lambda *_: None)
