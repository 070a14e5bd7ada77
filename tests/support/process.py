"""Running the product, and waiting for things."""

import json
import signal
import subprocess
import time

OUR_TRACEBACK = 'cortex_worker.py", line'  # a task's own tests may print one too


def until(predicate, timeout=20):
    """Return the predicate's first truthy value."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still false after {timeout} s")
        time.sleep(0.01)
    return value


class Process:
    """A command in a session of its own. Its output goes to files, readable while it runs."""

    def __init__(self, command, files, env, cwd, input=None):
        self._out, self._err, given = (files.with_suffix(suffix) for suffix in (".out", ".err", ".in"))
        given.write_bytes(input.encode() if isinstance(input, str) else input or b"")
        with given.open("rb") as stdin, self._out.open("ab") as out, self._err.open("ab") as err:
            self.popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL if input is None else stdin,
                stdout=out,
                stderr=err,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    @property
    def code(self):
        """The exit code, or None while it runs."""
        return self.popen.poll()

    @property
    def out(self):
        return self._out.read_bytes().decode(errors="replace")

    @property
    def err(self):
        return self._err.read_bytes().decode(errors="replace")

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)

    def wait(self, code=0, timeout=60):
        """Wait for the exit, which must have this code (None: any) and no traceback."""
        __tracebackhide__ = True
        try:
            self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s:\n{self.text}") from None
        assert OUR_TRACEBACK not in self.text, self.text
        assert code in (None, self.code), f"exit code {self.code}, not {code}:\n{self.text}"
        return self

    def wait_for(self, text, timeout=20):
        __tracebackhide__ = True
        try:
            until(lambda: self.code is not None or text in self.text, timeout)
        finally:
            assert text in self.text, f"no {text!r} (exit code {self.code}) in:\n{self.text}"
        return self

    def signal(self, number):
        self.popen.send_signal(number)

    def kill(self):
        """SIGKILL the process alone, as a crash would: its children live on."""
        self.signal(signal.SIGKILL)
        self.popen.wait()
