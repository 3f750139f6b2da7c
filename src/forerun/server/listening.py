"""Opens the listening socket, and runs the web server on it."""

import os
import signal
import socket
import sys
import threading
from types import FrameType

import uvicorn
from fastapi import FastAPI

from forerun.common.errors import ForerunError
from forerun.server.lanes import shorten_pauses

SHUTDOWN_S = 25  # after SIGTERM, within the 30 s that Kubernetes waits
STALL_MS = 60_000  # then the kernel drops a client that has stopped reading


def bind(host: str, port: int) -> socket.socket:
    """Binds a socket without listening, so that a taken port shows before a model loads."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)
        if sys.platform == "win32":  # where SO_REUSEADDR would let two servers have one port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
        else:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform == "linux":
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_MS)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "not a host name"
        raise ForerunError(
            f"cannot listen on {host:.100} port {port} ({reason}): change --host or --port"
        ) from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: FastAPI) -> uvicorn.Server:
    # No access log: a client may put anything in a URL.
    config = uvicorn.Config(app, log_level="error", access_log=False, lifespan="off", ws="none")
    return uvicorn.Server(config)


def run(app: FastAPI, listener: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C, and then gives the calls that are under way some time."""
    shorten_pauses()
    server = server_for(app)
    begin_to_stop = server.handle_exit
    # Nothing is unsaved, and a client that reads slowly or a long pass could hold up a tidy end.
    deadline = threading.Timer(SHUTDOWN_S, os._exit, [0])
    deadline.daemon = True

    def stop(number: int, frame: FrameType | None) -> None:
        if server.should_exit:
            os._exit(128 + number)
        deadline.start()
        begin_to_stop(number, frame)

    server.handle_exit = stop  # type: ignore[assignment,method-assign]
    # uvicorn raises the signal again when it is done, and a clean end should have status 0.
    signal.signal(signal.SIGTERM, begin_to_stop)
    server.run([listener])
