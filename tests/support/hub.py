"""A stand-in for the Hugging Face hub on loopback: enough of its API for the real client to download from."""

import contextlib
import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

# The hub's client reports progress every 10 MiB, so a transfer is held just past that.
HELD_AT_BYTES = 11 * 2**20
PROCESSOR_FILES = ("preprocessor_config.json", "tokenizer_config.json", "tokenizer.json")


class Hub:
    """`env` points a process at it, with an empty cache under `folder`."""

    def __init__(self, folder):
        self.cache = Path(folder) / "hub"
        self.requests = []
        self.resumed_at = []  # where each request for the rest of a file began
        self.gated = {}  # the token that opens each gated repo
        self.about = {}  # further fields of each repo's description, such as `downloads` and `tags`
        self.refusal = None  # the status and headers with which every request is refused
        self.peeked_bytes = 0  # sent for requests that ask for a stretch of a file, which aren't among `requests`
        self.broken = set()  # names of files that can't be had
        self.hang_ups = Counter()  # how often to hang up on a request, by its method and file
        self.lists_sizes = True
        self.sends_ranges = True
        self.holding = threading.Event()
        self._flowing = threading.Event()
        self._flowing.set()
        self._dropping = False
        self._repos = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}",
            "HF_HOME": str(folder),
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.release()
        self._server.shutdown()
        self._server.server_close()

    def publish(self, repo_id, files, branch="main"):
        """`files` maps each name to its bytes. Returns the commit."""
        listing = {name: (data, hashlib.sha256(data).hexdigest()) for name, data in files.items()}
        commit = hashlib.sha1(repr([(name, etag) for name, (_, etag) in listing.items()]).encode()).hexdigest()
        self._repos.setdefault(repo_id, {}).update(dict.fromkeys((branch, commit), (commit, listing)))
        return commit

    def hold(self):
        """Files larger than HELD_AT_BYTES stop there, and set `holding`, until `release`."""
        self.holding.clear()
        self._flowing.clear()

    def release(self):
        self._flowing.set()

    def drop(self):
        """Break off the transfers that are being held."""
        self._dropping = True
        self.release()

    def transfers(self):
        """The names of the files that have been asked for, with repeats."""
        paths = (path for method, path in self.requests if method == "GET" and "/resolve/" in path)
        return sorted(path.split("/", 5)[5] for path in paths)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        stretch = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not stretch:
            hub.requests.append((self.command, path))
        if hub.refusal:
            return self._send(hub.refusal[0], b"{}", hub.refusal[1])
        if path == "/api/models":
            return self._search(parse_qs(urlsplit(self.path).query))
        is_listing = path.startswith("/api/models/")
        owner, name, _, revision, file = [*path.removeprefix("/api/models").split("/", 5)[1:], *[""] * 5][:5]
        repo_id = f"{owner}/{name}"
        if repo_id not in hub._repos:
            return self._refuse(404, "RepoNotFound")
        if (revision or "main") not in hub._repos[repo_id]:
            return self._refuse(404, "RevisionNotFound")
        commit, files = hub._repos[repo_id][revision or "main"]
        if is_listing:
            siblings = [
                {"rfilename": each, "size": len(data) if hub.lists_sizes else None} for each, (data, _) in files.items()
            ]
            about = {"id": repo_id, "sha": commit, "siblings": siblings, "gated": repo_id in hub.gated and "manual"}
            return self._send(200, json.dumps(about | hub.about.get(repo_id, {})).encode(), {})
        if repo_id in hub.gated and self.headers.get("Authorization") != f"Bearer {hub.gated[repo_id]}":
            return self._refuse(401, "GatedRepo")
        if file not in files:
            return self._refuse(404, "EntryNotFound")
        if hub.hang_ups[self.command, file] > 0:
            hub.hang_ups[self.command, file] -= 1
            return None
        if stretch:
            data = files[file][0][int(stretch[1]) : int(stretch[2]) + 1] if hub.sends_ranges else files[file][0]
            hub.peeked_bytes += len(data)
            return self._send(206 if hub.sends_ranges else 200, data, {}, may_hold=False)
        if file in hub.broken and self.command == "GET":
            return self._refuse(410, "Gone")
        data, headers = files[file][0], {"ETag": f'"{files[file][1]}"', "X-Repo-Commit": commit}
        if hub.sends_ranges and (asked := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))):
            hub.resumed_at.append(start := int(asked[1]))
            return self._send(
                206, data[start:], headers | {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
            )
        return self._send(200, data, headers)

    do_HEAD = do_GET

    def _search(self, query):
        hub, words = self.server.hub, query["search"][0].lower().split()
        found = [{"id": each} | hub.about.get(each, {}) for each in hub._repos if all(w in each.lower() for w in words)]
        found.sort(key=lambda each: -each.get(query["sort"][0], 0))
        self._send(200, json.dumps(found[: int(query["limit"][0])]).encode(), {})

    def _refuse(self, status, code):
        self._send(status, json.dumps({"error": code}).encode(), {"X-Error-Code": code})

    def _send(self, status, body, headers, may_hold=True):
        hub = self.server.hub
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[:HELD_AT_BYTES])
                if may_hold and len(body) > HELD_AT_BYTES and not hub._flowing.is_set():
                    hub.holding.set()
                    hub._flowing.wait()
                    if hub._dropping:
                        return
                self.wfile.write(body[HELD_AT_BYTES:])


def fake_model(version="1", large=False):
    """The files of a chat model that look whole, but would not load."""
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "version": version}
    weights = safetensors(version.encode() * (HELD_AT_BYTES + 10**6 if large else 1000))
    return {"config.json": json.dumps(config).encode(), "model.safetensors": weights, "tokenizer.json": b"{}"}


def whisper_conversion():
    """Laid out as mlx-community's are, with no tokenizer. It would not load."""
    config = {"model_type": "whisper", "n_vocab": 51865, "n_mels": 80}
    return {"config.json": json.dumps(config).encode(), "weights.safetensors": safetensors(bytes(8))}


def safetensors(data):
    tensor = {"dtype": "F16", "shape": [len(data) // 2], "data_offsets": [0, len(data)]}
    header = json.dumps({"__metadata__": {}, "w": tensor}).encode()
    return len(header).to_bytes(8, "little") + header + data


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def put_in_cache(cache, repo_id, files):
    """As another program's download would leave it. Returns the snapshot."""
    repo = write_files(cache / f"models--{repo_id.replace('/', '--')}", {"refs/main": b"a" * 40})
    return write_files(repo / "snapshots" / ("a" * 40), files)
