"""Small real projects that install with no network."""

import json

from support.world import write_files

PACKAGE = {"name": "app", "version": "1.0.0", "dependencies": {"lib": "file:lib"}}
NODE_FILES = {
    "package.json": json.dumps(PACKAGE),
    "lib/package.json": '{"name": "lib", "version": "1.0.0"}',
    "lib/index.js": "",
    ".gitignore": "node_modules\n",
}
# By tool: the files, the command that writes the lockfile, the setup that it implies, and a test.
PROJECTS = {
    "npm": (NODE_FILES, "npm install", "npm ci", "node -e 'require(\"lib\")'"),
    "pnpm": (NODE_FILES, "pnpm install", "pnpm install --frozen-lockfile", "node -e 'require(\"lib\")'"),
    "uv": (
        {
            "pyproject.toml": '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\n',
            ".gitignore": ".venv\n",
        },
        "uv lock",
        "uv sync --locked",
        ".venv/bin/python -V",
    ),
    "go": ({"go.mod": "module app\n\ngo 1.18\n", "app.go": "package app\n"}, "true", "go mod download", "go build"),
    "cargo": (
        {"Cargo.toml": '[package]\nname = "app"\nversion = "0.1.0"\nrust-version = "1.60"\n', "src/lib.rs": ""},
        "cargo generate-lockfile",
        "cargo fetch --locked",
        "cargo check",
    ),
}


def publish(world, files, command="true"):
    write_files(world.repo, files)
    world.run("sh", "-c", command)
    world.git("add", "-A")
    world.git("commit", "--allow-empty", "-m", "Set the project up")
    world.git("push")


def use_lfs(world):
    """*.bin goes to LFS, whose filter is set up as its installer does it, and whose hooks no clone has."""
    world.use("git-lfs")
    world.git("lfs", "install", "--skip-repo")
    world.git("config", "--global", "lfs.url", world.origin.as_uri())
    world.commit({".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n"})


def fresh_clone(world, branch):
    folder = world.root / f"fresh-{len(list(world.root.glob('fresh-*')))}"
    world.git("clone", "--branch", branch, world.origin, folder)
    return folder
