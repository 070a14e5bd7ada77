"""Runs a program with no terminal and collects its output, even if it leaves children behind."""

import contextlib
import os
import select
import signal
import subprocess
import threading
from pathlib import Path


class Pipe:
    """Collects what is written to a pipe for as long as anything holds it open."""

    def __init__(self):
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._data = bytearray()
        self._ended = False
        self._lock = threading.Lock()
        threading.Thread(target=self._follow, daemon=True).start()

    def text(self):
        self._drain()
        return self._data.decode(errors="replace").replace("\r\n", "\n")

    def _drain(self):
        with self._lock, contextlib.suppress(BlockingIOError):
            while not self._ended:
                chunk = os.read(self._reader, 65536)
                self._data += chunk
                self._ended = not chunk

    def _follow(self):
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        while not self._ended:
            poll.poll()
            self._drain()
        os.close(self._reader)


class Process:
    """A running program. `stdout` and `stderr` are its output so far, as UTF-8 with plain newlines."""

    def __init__(self, argv, env, **options):
        self._out, self._err = Pipe(), Pipe()
        try:
            self._popen = subprocess.Popen(
                [str(word) for word in argv],
                env={name: str(value) for name, value in env.items() if value is not None},
                stdin=subprocess.PIPE,
                stdout=self._out.writer,
                stderr=self._err.writer,
                start_new_session=True,
                **options,
            )
        finally:
            os.close(self._out.writer)
            os.close(self._err.writer)
        self._popen.stdin.close()
        self.pid = self._popen.pid

    @property
    def stdout(self):
        return self._out.text()

    @property
    def stderr(self):
        return self._err.text()

    def poll(self):
        return self._popen.poll()

    def wait(self, timeout=60):
        """Returns a CompletedProcess once the program itself has ended. Kills it if time runs out."""
        try:
            code = self._popen.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            message = f"{self._popen.args} still ran after {timeout} s:\n{self.stdout}{self.stderr}"
            raise TimeoutError(message) from None
        return subprocess.CompletedProcess(self._popen.args, code, self.stdout, self.stderr)

    def kill(self):
        """Kills the program and its process group, if it still runs."""
        if self.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
            self._popen.wait()


def checked(result):
    """Returns the result of a step that has to succeed."""
    if result.returncode != 0:
        raise RuntimeError(f"{result.args} exited {result.returncode}:\n{result.stdout}{result.stderr}")
    return result


def proc_files(name):
    """Yields the id of each process and the bytes of its /proc/ID/NAME."""
    for folder in Path("/proc").glob("[0-9]*"):
        content = proc_file(folder.name, name)
        if content:
            yield int(folder.name), content


def proc_file(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""
