"""Open a page in headless Chromium, with no network."""

import os
import re
import shutil
import subprocess
import tempfile
from html.parser import HTMLParser

import pytest

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--enable-logging=stderr",
    "--hide-scrollbars",
)


class Page(HTMLParser):
    """A document's visible `text`, the `tags` that it uses, and its `images`' sources."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.images, self._words = set(), [], []
        self.feed(html)
        self.text = " ".join(" ".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images.append(dict(attributes)["src"])

    def handle_data(self, data):
        if self.lasttag != "style":
            self._words.append(data)


def open_page(path, screenshot=None, height=4000):
    """The page as Chromium built it. Anything on its console, a blocked request too, fails the test."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [chromium, *FLAGS, f"--user-data-dir={profile}", "--dump-dom"]
        command += ["--no-sandbox"] if os.geteuid() == 0 else []
        command += [f"--screenshot={screenshot}", f"--window-size=1100,{height}"] if screenshot else []
        done = subprocess.run(
            [*command, path.resolve().as_uri()], capture_output=True, text=True, timeout=300, check=True
        )
    console = re.findall(r".*:CONSOLE.*", done.stderr)
    assert not console, console
    page = Page(done.stdout)
    assert all(source.startswith("data:image/") for source in page.images)
    return page
