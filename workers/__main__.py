"""`python -P -m workers FD`, where FD is the socket to the router."""

import socket
import sys

from workers.runtime.lifecycle import run

control = socket.socket(fileno=int(sys.argv[1]))
control.set_inheritable(False)
run(control)
