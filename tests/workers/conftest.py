import functools
import http.server
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.workers.vlm.samples import mp4, png


@dataclass
class Site:
    """Media in a folder that requests may read, in one that they may not, and at a URL that counts its visits."""

    allowed: Path
    private: Path
    url: str
    visits: list


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    allowed, private = (tmp_path_factory.mktemp(name).resolve() for name in ("allowed", "private"))
    for folder in (allowed, private):
        (folder / "red.png").write_bytes(png("red"))
        (folder / "red.mp4").write_bytes(mp4("red"))
    (allowed / "link.png").symlink_to(private / "red.png")
    visits = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            visits.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=private)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield Site(allowed, private, f"http://127.0.0.1:{server.server_port}", visits)
        server.shutdown()
