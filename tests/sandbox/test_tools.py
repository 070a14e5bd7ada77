"""Real tools work inside with no grant, from a home folder that has none of their caches yet."""

import json
import shutil

import pytest

from support.packages import npm_tarball, wheel
from support.projects import fresh_clone, publish, use_lfs
from support.world import need, write_files

NODE = {
    "package.json": json.dumps({"name": "app", "dependencies": {"lib": "file:./lib.tgz"}}),
    ".gitignore": "node_modules\n.yarn\n.pnp.*\n",
    **npm_tarball("lib"),
}
USE_NODE = "node -e 'require(\"lib\")'"
PROJECT = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\n'
PYTHON = {".gitignore": ".venv\n", **wheel("lib", "wheels")}
USE_PYTHON = "python -c 'import lib'"
GO = {
    "go.mod": "module app\n\ngo 1.18\n\nrequire example.test/lib v0.0.0\n\nreplace example.test/lib => ./lib\n",
    "lib/go.mod": "module example.test/lib\n\ngo 1.18\n",
    "lib/lib.go": "package lib\n",
    "app.go": 'package app\n\nimport _ "example.test/lib"\n',
}
RUST = {
    "Cargo.toml": '[package]\nname = "app"\nversion = "0.1.0"\nedition = "2021"\n[dependencies]\nlib = "1"\n',
    "src/lib.rs": "#[test]\nfn works() { assert_eq!(lib::VALUE, 1) }\n",
    ".cargo/config.toml": '[source.crates-io]\nreplace-with = "here"\n[source.here]\ndirectory = "vendor"\n',
    "vendor/lib/Cargo.toml": '[package]\nname = "lib"\nversion = "1.0.0"\n',
    "vendor/lib/src/lib.rs": "pub const VALUE: u8 = 1;\n",
    "vendor/lib/.cargo-checksum.json": '{"files": {}}',
    ".gitignore": "target\n",
}
UV = PROJECT + 'dependencies = ["lib"]\n[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'
POETRY = PROJECT + "[tool.poetry]\npackage-mode = false\n"
# The files, the command that writes the lockfile, the test, and a setup if the lockfile implies none.
PROJECTS = {
    "npm": (NODE, "npm install", f"npm exec -- {USE_NODE}", None),
    "pnpm": (NODE, "pnpm install", f"pnpm exec {USE_NODE} && ! ls -d .pnpm-store node_modules/.pnpm-store", None),
    "new-pnpm": (NODE, "pnpm install", f"pnpm exec {USE_NODE} && ! ls -A . node_modules | grep pnpm-store", None),
    "yarn": (NODE, "yarn install --offline", f"yarn {USE_NODE}", None),
    "new-yarn": (NODE, "yarn install", f"yarn {USE_NODE}", None),
    "uv": ({**PYTHON, "pyproject.toml": UV}, "uv lock", f"uv run {USE_PYTHON}", None),
    "poetry": ({**PYTHON, "pyproject.toml": POETRY}, "poetry add wheels/*.whl", f"poetry run {USE_PYTHON}", None),
    "python3": (PYTHON, "true", USE_PYTHON, "python3 -m venv .venv && pip install --no-index -f wheels lib"),
    "go": (GO, "go mod vendor", "go build ./...", None),
    "cargo": (RUST, "cargo generate-lockfile", "cargo test --lib", None),
}


def forget_caches(world):
    for path in world.home.iterdir():
        if path.is_dir():
            shutil.rmtree(path)


@pytest.mark.parametrize("tool", PROJECTS)
def test_a_package_manager_installs_and_tests(world, tool):
    files, lock, test, setup = PROJECTS[tool]
    world.use(tool, "python3")
    publish(world, files, lock)
    forget_caches(world)
    result = world.task(f"touch a; {test}", "--test", test, *(["--setup", setup] if setup else []), timeout=120)
    assert world.git("diff", "--name-only", "origin/main", result["commit"]) == "a"
    assert "sandbox" not in result["summary"]


def test_huskys_hooks_are_installed_and_run(world):
    world.use("husky")
    world.commit({".husky/pre-commit": "echo hooked > hello.txt; git add hello.txt\n"})
    assert world.files(world.task("touch a", "--setup", "husky")["branch"])["hello.txt"] == "hooked\n"


def test_pre_commit_fetches_its_hooks_and_runs_them(world):
    world.use("pre-commit")
    manifest = "- {id: mark, name: mark, entry: mark.sh, language: script}\n"
    publish(world, {".pre-commit-hooks.yaml": manifest, "mark.sh": "#!/bin/sh\necho hooked > a\n"}, "chmod +x mark.sh")
    repos = [{"repo": str(world.origin), "rev": world.git("rev-parse", "HEAD"), "hooks": [{"id": "mark"}]}]
    world.commit({".pre-commit-config.yaml": json.dumps({"repos": repos})})
    assert world.files(world.task("touch a", "--setup", "pre-commit install")["branch"])["a"] == "hooked\n"


def test_lfs_files_are_fetched_changed_and_uploaded(world):
    use_lfs(world)
    first = world.task("seq 1000 > big.bin", "--branch", "data")
    shutil.rmtree(world.repo / ".git/lfs")
    world.task("seq 1000 | cmp - big.bin && echo more >> big.bin", "--branch", first["branch"])
    assert (fresh_clone(world, "data") / "big.bin").read_text().endswith("1000\nmore\n")


def test_a_commit_is_signed_with_a_key_that_the_task_cannot_read(world):
    world.use("ssh-keygen")
    write_files(world.home, {".ssh/config": ""})
    world.prefix = []  # ssh-keygen wants a user that /etc/passwd has
    world.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", world.home / ".ssh/id")
    for key, value in {
        "gpg.format": "ssh",
        "user.signingkey": world.home / ".ssh/id",
        "commit.gpgsign": "true",
    }.items():
        world.git("config", "--global", key, value)
    world.hook("pre-commit", '! cat "$HOME/.ssh/id"')
    own_repository = 'git init -q "$TMPDIR/r" && git -C "$TMPDIR/r" commit -q --allow-empty -m one'
    result = world.task("touch a; git add a; git commit -qm mine", "--test", own_repository)
    assert "BEGIN SSH SIGNATURE" in world.git("cat-file", "commit", result["commit"])


def test_a_test_can_use_a_port_a_terminal_and_shared_memory(world):
    world.use("python3")
    uses = "import multiprocessing, os, socket; os.openpty(); socket.create_server(('127.0.0.1', 0)); multiprocessing.Lock()"
    assert world.task("touch a", "--test", f'{need("python3")} -c "{uses}"')["pushed"]
