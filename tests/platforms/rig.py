"""What the rigs share: their life cycle, and local servers."""

import contextlib
import socket

from support.process import until

from .process import Process


class Rig:
    """A context manager. `_start` sets things up and notes on `_cleanup` how to undo each step."""

    def __enter__(self):
        with contextlib.ExitStack() as self._cleanup:
            self._start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    def _spawn(self, argv, env, **options):
        process = Process(argv, env, **options)
        self._cleanup.callback(process.kill)
        return process

    def _serve(self, argv, env, ready, **options):
        """Starts a server and waits until `ready()` is true."""
        server = self._spawn(argv, env, **options)
        until(lambda: server.poll() is not None or ready(), 30)
        if server.poll() is not None:
            raise RuntimeError(f"{argv[0]} exited {server.poll()}:\n{server.stdout}{server.stderr}")
        return server


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
