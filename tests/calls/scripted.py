"""A server that answers with exactly the bytes it is told to, for what no HTTP library would send.

`python scripted.py PORT`. A request's `X-Script` header is a JSON list of steps, after which the connection closes:

    "text"           send it, one byte a character      {"pad": n}    send n bytes
    {"wait": path}   wait until this file exists        {"echo": 1}   answer with the request's own head
    {"exit": n}      end the process                    {"count": path}   add one character to this file
    {"unless": path, "send": "text"}   if this file doesn't exist, send the text and stop there
    {"listen": 1}    wait until more arrives on this connection, or the router closes it
    {"sleep": s}     wait this long                     {"take": path}    wait for this file, and delete it

With an `X-Unread` header, the request's body is left unread.
"""

import json
import os
import socketserver
import sys
import time


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        head = b""
        while (line := self.rfile.readline()).strip():
            head += line
        headers = {
            name.lower(): value.strip() for name, _, value in (each.partition(b":") for each in head.split(b"\n"))
        }
        if b"x-unread" not in headers:
            self.rfile.read(int(headers.get(b"content-length", 0)))
        for step in json.loads(headers.get(b"x-script", b'[{"echo": 1}]')):
            match step:
                case str():
                    self.wfile.write(step.encode("latin-1"))
                case {"pad": size}:
                    self.wfile.write(b"x" * size)
                case {"wait": path} | {"take": path}:
                    while not os.path.exists(path):
                        time.sleep(0.01)
                    if "take" in step:
                        os.remove(path)
                case {"sleep": seconds}:
                    time.sleep(seconds)
                case {"listen": _}:
                    self.rfile.read(1)
                case {"echo": _}:
                    start = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(head)
                    self.wfile.write(start + head)
                case {"count": path}:
                    with open(path, "a") as file:
                        file.write("x")
                case {"unless": path, "send": text} if not os.path.exists(path):
                    self.wfile.write(text.encode("latin-1"))
                    return
                case {"exit": status}:
                    os._exit(status)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True

    def handle_error(self, request, client_address):
        """The router hangs up on purpose in some tests."""


with Server(("127.0.0.1", int(sys.argv[1])), Handler) as server:
    print(server.server_address[1], flush=True)
    server.serve_forever()
