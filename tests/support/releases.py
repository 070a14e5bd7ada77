"""Other versions of the product, for a hub to serve."""

import subprocess
import sys

import cortex_worker
from support.tools import unavailable
from support.world import PRODUCT, PROJECT

FIRST_RELEASE = "b66148c"
VERSION = cortex_worker.__version__
# Faults go in just before this, and use only the standard library, so that they fit any later text of the product.
ENTRY = "\nif __name__ =="
CRASH_ON_SAVING = """
def crash_on_saving(event, args):
    if event == "os.rename" and os.path.basename(args[1]) == {name!r}:
        sys.exit("crashed on saving " + {name!r})
sys.addaudithook(crash_on_saving)
"""
PAUSE = """
if {command!r} in sys.argv:
    open(os.environ["BOX"] + "/began", "w").close()
    time.sleep(1)
"""


def release(version=VERSION, crash_in=None, crash_on_saving=None, pause_in=None, cut_short=False):
    """The file under another version, with a fault if one is asked for.

    `crash_in` and `pause_in` name a command, and `crash_on_saving` a file. A pause shows itself to `began`.
    A file that is cut short still parses.
    """
    source = PRODUCT.read_text(encoding="utf-8").replace(f'__version__ = "{VERSION}"', f'__version__ = "{version}"')
    body, ending = source.split(ENTRY)
    if crash_in:
        body += f"\nassert {crash_in!r} not in sys.argv"
    if crash_on_saving:
        body += CRASH_ON_SAVING.format(name=crash_on_saving)
    if pause_in:
        body += PAUSE.format(command=pause_in)
    return (body if cut_short else body + ENTRY + ending).encode()


def first_release(folder):
    """The real 0.1.0, from the history of this repository."""
    shown = subprocess.run(["git", "show", f"{FIRST_RELEASE}:cortex_worker.py"], cwd=PROJECT, capture_output=True)
    if shown.returncode:
        unavailable(f"this clone lacks commit {FIRST_RELEASE}")
    (folder / "first-release").mkdir(exist_ok=True)
    (folder / "first-release/cortex_worker.py").write_bytes(shown.stdout)
    return [sys.executable, "-I", "-S", folder / "first-release/cortex_worker.py"]
