import pytest

import cortex_worker
from support.tools import unavailable


@pytest.fixture
def world(world):
    """With an ordinary user, and nothing granted. $BOX can be written as it lies in a temporary folder."""
    if obstacle := cortex_worker.CONFINER.obstacle():
        unavailable(obstacle)
    world.drop_root()
    del world.env["CORTEX_ALLOW"]
    return world
