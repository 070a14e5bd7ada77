"""The worktree on a disk that ignores case, as those of macOS and Windows do. The clone's disk does not."""

import subprocess

import pytest

from .tools import program, require_root


@pytest.fixture
def case_blind(world):
    require_root("mounting a disk")
    image, folder = world.root / "disk.img", world.root / "disk"
    folder.mkdir()
    with open(image, "wb") as file:
        file.truncate(1024 * 1024 * 1024)
    subprocess.run([program("mkfs.exfat"), image], check=True, capture_output=True)
    device = subprocess.check_output([program("losetup"), "--find", "--show", image], text=True).strip()
    try:
        subprocess.run([program("mount.exfat-fuse"), device, folder], check=True, capture_output=True)
        world.env["CORTEX_WORKER_HOME"] = str(folder / "worker")
        yield
    finally:
        subprocess.run([program("umount"), "--lazy", folder])
        subprocess.run([program("losetup"), "--detach", device], check=True)


def test_a_change_of_case_is_committed(world, case_blind):
    world.commit({"Button.js": "b\n", "Parts/a.js": "a\n", "index.js": "Button\n"})
    result = world.task("mv Button.js t; mv t button.js; mv Parts t; mv t parts; echo button > index.js")
    assert set(world.files(result["branch"])) == {"README.md", "button.js", "parts/a.js", "index.js"}


def test_files_that_differ_only_in_case_do_not_overwrite_each_other(world, case_blind):
    twins = {"README.md": "upper\n", "readme.md": "lower case\n", "Docs/a": "a\n", "docs/b": "b\n"}
    world.commit(twins)
    result = world.task("touch new; echo edited > docs/b")
    assert world.files(result["branch"]) == {**twins, "new": "", "docs/b": "edited\n"}
