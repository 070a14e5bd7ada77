"""Other versions of the product, for a hub to serve."""

import cortex_worker
from support.world import PRODUCT

VERSION = cortex_worker.__version__


def release(version=VERSION, crash_in=None):
    """The file under another version. It can be made to crash in one command."""
    source = PRODUCT.read_text(encoding="utf-8").replace(f'__version__ = "{VERSION}"', f'__version__ = "{version}"')
    if crash_in:
        source = source.replace("\nif __name__ ==", f"\nassert {crash_in!r} not in sys.argv\nif __name__ ==")
    return source.encode()
