"""Whatever an engine does, a task passes its tests exactly when a fresh clone of its branch does.

FRESH_CLONE_ROUNDS sets the number of tasks. Those of one project share a worktree, and so its kept install.
"""

import json
import os
import random
from typing import NamedTuple

import pytest

from support.packages import backend, npm_tarball, wheel
from support.projects import fresh_clone, publish

ROUNDS = int(os.environ.get("FRESH_CLONE_ROUNDS", "5"))
TASKS_PER_PROJECT = 5


class Kind(NamedTuple):
    tool: str
    files: dict
    lock: str
    setup: str
    test: str
    moves: list


# The test loads each module that `uses` names, and wants the value 1 of it. It leaves a report behind.
NODE_TEST = """const fs = require('fs'); fs.writeFileSync('report.xml', String(Math.random()));
for (const name of fs.readFileSync('uses', 'utf8').split(/\\s+/).filter(Boolean))
  if (require(name.replace('./', './%s/')).value !== 1) process.exit(1);
"""
PYTHON_TEST = """import importlib, random
open("report.xml", "w").write(str(random.random()))
assert all(importlib.import_module(name).VALUE == 1 for name in open("uses").read().split())
"""
GIT_MOVES = [
    "git add -A",
    "git add -A; git commit -qm mine",
    "git stash -u; git stash pop",
    "git checkout -qb side$$",
    "git clean -fdx",
    "git add -A; git commit -qm mine; git reset -q HEAD~",
    "git gc -q --prune=now",
    "echo 'extra.*' >> .git/info/exclude",
    "echo x >> README.md",
]
NODE_MOVES = [
    "echo 'exports.value = 0' > src/app.js",
    "echo 'exports.value = 1 // again' > src/app.js",
    "mv src/app.js src/moved.js",
    "echo 'exports.value = 1' > src/extra.js; echo ./extra >> uses",
    "mkdir -p src/hidden; echo 'exports.value = 1' > src/hidden/a.js; echo ./hidden/a >> uses",
    "sed -i /hidden/d .gitignore",
    "mkdir -p dist; echo 'exports.value = 1' > dist/app.js",
    "echo other >> uses",
    "sed -i /lib/d uses",
    "npm install ./other.tgz; echo other >> uses",
    "npm install --no-save ./other.tgz; echo other >> uses",
    "npm pkg set dependencies.other=file:./other.tgz",
    "npm pkg delete dependencies.lib; npm install --package-lock-only",
    "echo 'exports.value = 0' > node_modules/lib/index.js",
    "cp -r node_modules/lib node_modules/other; echo other >> uses",
    "mv node_modules/lib node_modules/renamed",
    "rm -rf node_modules",
    "npm ci",
    "node test.js",
]
PYTHON_MOVES = [
    "echo 'VALUE = 0' > src/app.py",
    "echo 'VALUE = 1 # again' > src/app.py",
    "echo 'VALUE = 0' > src/app.py; sed -i /app/d uses",
    "echo 'VALUE = 0' > src/built.py",
    "echo 'VALUE = 1' > src/extra.py; echo extra >> uses",
    "mkdir -p src/hidden; echo 'VALUE = 1' > src/hidden/a.py; echo hidden.a >> uses",
    "sed -i /hidden/d .gitignore",
    "echo other >> uses",
    "sed -i /lib/d uses",
    "uv add other; echo other >> uses",
    "uv pip install other; echo other >> uses",
    """sed -i 's/\\["lib"\\]/["lib", "other"]/' pyproject.toml""",
    "uv remove --no-sync lib",
    "echo 'VALUE = 0' | tee .venv/lib/*/site-packages/lib.py",
    "rm -rf .venv",
    "uv sync",
    "uv run python check.py",
]


def node_kind(scripts, folder):
    package = {"name": "app", "dependencies": {"lib": "file:./lib.tgz"}, "scripts": scripts}
    files = {
        "package.json": json.dumps(package),
        "src/app.js": "exports.value = 1\n",
        "test.js": NODE_TEST % folder,
        "uses": "./app\nlib\n",
        ".gitignore": "node_modules\ndist\nhidden\n",
        **npm_tarball("lib"),
        **npm_tarball("other"),
    }
    return Kind("npm", files, "npm install", "npm ci", "node test.js", NODE_MOVES)


UV_FILES = {
    "pyproject.toml": '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["lib"]\n'
    '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'
    '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
    "backend.py": backend('open("src/built.py", "w").write(open("src/app.py").read())'),
    "src/app.py": "VALUE = 1\n",
    "check.py": PYTHON_TEST,
    "uses": "app\nbuilt\nlib\n",
    ".gitignore": ".venv\nbuilt.py\nhidden\n",
    **wheel("lib", "wheels"),
    **wheel("other", "wheels"),
}
KINDS = [
    node_kind({}, "src"),
    node_kind({"prepare": "mkdir -p dist && cp -r src/. dist"}, "dist"),
    Kind("uv", UV_FILES, "uv lock", "uv sync --locked", ".venv/bin/python check.py", PYTHON_MOVES),
]


@pytest.mark.parametrize("seed", range(ROUNDS // TASKS_PER_PROJECT))
def test_a_task_passes_exactly_when_a_fresh_clone_does(world, seed, record_property):
    chance, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    world.use(kind.tool)
    world.env.update(npm_config_audit="false", npm_config_update_notifier="false")
    publish(world, kind.files, kind.lock)
    world.profile(testCommand=kind.test, repairRounds=0)
    for number in range(TASKS_PER_PROJECT):
        moves = chance.sample(kind.moves, chance.randint(1, 3)) + chance.sample(GIT_MOVES, chance.randint(0, 2))
        chance.shuffle(moves)
        result = world.task("\n".join([*moves, f"echo {number} > task.txt"]), code=None)
        assert result["status"] in ("completed", "failed"), (moves, result)
        clone = fresh_clone(world, result["branch"])
        assert not (clone / "report.xml").exists() or result["error"].startswith("setup failed"), moves
        assert not list(clone.glob("**/__pycache__")), moves
        fresh = world.run("sh", "-c", f"{kind.setup} && {kind.test}", cwd=clone, code=None)
        assert (result["status"] == "completed") == (fresh.code == 0), (moves, result["error"], fresh.text)
        record_property("fresh_clone_task", result["status"])
