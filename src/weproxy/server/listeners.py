"""The sockets on which the proxy listens."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from weproxy.errors import UserError
from weproxy.settings import host_and_port

_BACKLOG = 4096


@contextmanager
def tcp_listeners(address: str, option: str) -> Iterator[list[socket.socket]]:
    """One listener for each address that the host name has, all on the same port."""
    host, port = host_and_port(address)
    with ExitStack() as stack:
        listeners = []
        try:
            for family, _, _, _, found in dict.fromkeys(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)):
                with _unless_unavailable(is_tolerated=family == socket.AF_INET6 and ":" not in host):
                    bound = socket.create_server((found[0], port), family=family, backlog=_BACKLOG)
                    listeners.append(stack.enter_context(bound))
                    port = bound.getsockname()[1]
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise UserError(f"cannot listen on {address} ({reason}); choose another with {option}") from error
        yield listeners


@contextmanager
def unix_listener(folder: Path, port: int) -> Iterator[socket.socket]:
    """The socket is named as libpq expects. As with Postgres, the folder's permissions decide who may connect."""
    path = folder / f".s.PGSQL.{port}"
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            with socket.socket(socket.AF_UNIX) as trial:
                if trial.connect_ex(str(path)) == errno.ECONNREFUSED and path.is_socket():  # left by a killed proxy
                    path.unlink()
            listener.bind(str(path))
        except OSError as error:
            raise UserError(f"cannot listen on {path} ({error.strerror or error}); see socket_folder") from error
        try:
            path.chmod(0o777)
            listener.listen(_BACKLOG)
            yield listener
        finally:
            path.unlink(missing_ok=True)


@contextmanager
def _unless_unavailable(is_tolerated: bool) -> Iterator[None]:
    """`localhost` names ::1 even on machines that have IPv6 switched off."""
    try:
        yield
    except OSError as error:
        if not (is_tolerated and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)):
            raise
