"""A model hub on loopback, whose one file stops halfway until it is told to go on."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "1" * 40
HALF_BYTES = 20 * 2**20  # the hub's client reports in steps of 10 MiB


@contextlib.contextmanager
def slow_hub():
    """Gives its address, and the event that releases the second half."""
    go_on = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"X-Repo-Commit": COMMIT, "ETag": "2" * 64, "Content-Length": 2 * HALF_BYTES}.items():
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self):
            if self.path.startswith("/api/"):
                files = [{"rfilename": "model.safetensors", "size": 2 * HALF_BYTES}]
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps({"id": "some/model", "sha": COMMIT, "siblings": files}).encode())
                return
            self.do_HEAD()
            with contextlib.suppress(OSError):
                # Paced, since the router drops a report that closely follows another.
                for _ in range(8):
                    go_on.wait(0.1)
                    self.wfile.write(bytes(HALF_BYTES // 8))
                go_on.wait()
                self.wfile.write(bytes(HALF_BYTES))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", go_on
        finally:
            go_on.set()
            server.shutdown()
