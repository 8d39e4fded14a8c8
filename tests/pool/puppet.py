"""Stands in for a built-in worker. Once loaded, it joins the router's channel to whoever connects to its socket."""

import json
import os
import socket
import sys
import threading

control = socket.socket(fileno=int(sys.argv[-1]))
from_router = control.makefile("rb")
for line in from_router:
    if (message := json.loads(line))["op"] == "load":
        break
    control.sendall(b'{"op": "warmed"}\n')
else:
    sys.exit()

listener = socket.socket(socket.AF_UNIX)
listener.bind(message["spec"]["socket_path"])
listener.listen()
control.sendall(b'{"op": "ready"}\n')
test, _ = listener.accept()
test.sendall(line)


def pass_on(lines, to):
    held = []
    for each in lines:
        if (order := json.loads(each))["op"] == "allocate":
            held.append(b"1" * order["bytes"])
        else:
            to.sendall(each)
    os._exit(0)


threading.Thread(target=pass_on, args=(test.makefile("rb"), control)).start()
pass_on(from_router, test)
