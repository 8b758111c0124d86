"""Keeps other users out of a run on one machine, where verl's libraries would listen with no password.

`cluster.py` names a folder that only the user can open. Each process of the run then meets the others in there.
On a cluster that the user has started there is no such folder, and the libraries use the network as usual.
"""

import errno
import os
import re
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import zmq

FOLDER = "TUNEPROOF_SOCKETS"
"""The environment variable that names the folder."""
PUBLIC_ADDRESS = re.compile(r"tcp://.*:(\d+)|ipc:///tmp/([^/]+)")


@cache
def move_zeromq() -> None:
    """TransferQueue 0.1.11 and verl 0.9.1's weight transfer unpickle whatever reaches their sockets."""

    def moved(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(socket: zmq.Socket[Any], address: str) -> Any:
            folder, public = os.environ.get(FOLDER), PUBLIC_ADDRESS.fullmatch(address)
            if not (folder and public):
                return method(socket, address)
            port, name = public.groups()
            path = Path(folder, port or name)
            if port and method.__name__ == "bind" and path.exists():  # ZeroMQ would replace the other socket.
                raise zmq.ZMQError(errno.EADDRINUSE)
            return method(socket, f"ipc://{path}")

        return call

    for name in ("bind", "unbind", "connect", "disconnect"):
        setattr(zmq.Socket, name, moved(getattr(zmq.Socket, name)))


def move_torch_store() -> None:
    """The store at which torch 2.13's ranks meet listens on every interface, whatever address it is given."""
    from torch.distributed import FileStore, HashStore, Store

    rendezvous: Any = import_module("torch.distributed.rendezvous")  # A function has taken the module's name.
    on_a_port = rendezvous._create_c10d_store

    def store(host: str, port: int, rank: int, world_size: int, timeout: timedelta, *options: Any) -> Store:
        if not (folder := os.environ.get(FOLDER)):
            return on_a_port(host, port, rank, world_size, timeout, *options)
        return FileStore(str(Path(folder, f"store-{port}")), world_size) if world_size > 1 else HashStore()

    rendezvous._create_c10d_store = store


def close_vllms_api() -> None:
    """verl 0.9.1 also offers each vLLM over HTTP. tuneproof never calls that, on any cluster."""
    from verl.utils.net_utils import get_free_port
    from verl.workers.rollout import utils

    async def hold_a_port(app: Any, arguments: Any, address: str) -> Any:
        return get_free_port(address, with_alive_sock=True)  # verl tells its servers apart by it. Nothing listens.

    utils.run_uvicorn = hold_a_port
