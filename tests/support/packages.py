"""Packages as registries serve them, made by hand, so that an install needs no network. Each is {path: bytes}."""

import io
import json
import tarfile
import zipfile
from importlib import metadata


def wheel(name, folder):
    info = f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": "VALUE = 1\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return {f"{folder}/{name}-1.0-py3-none-any.whl": data.getvalue()}


def npm_tarball(name):
    files = {"package.json": json.dumps({"name": name, "version": "1.0.0"}), "index.js": "exports.value = 1\n"}
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for path, text in files.items():
            entry = tarfile.TarInfo(f"package/{path}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return {f"{name}.tgz": data.getvalue()}


def pytest_wheels(folder):
    """The pytest that is running, with what it needs, and a stand-in for the pip that `uv venv --seed` adds."""
    wheels = {}
    for name in ("pip", "setuptools", "wheel"):
        wheels.update(wheel(name, folder))
    needed = ("pytest", "pluggy", "iniconfig", "packaging", "pygments", "exceptiongroup", "tomli", "typing_extensions")
    for package in metadata.distributions():
        name = package.metadata["Name"].lower().replace("-", "_")
        if name in needed:
            data = io.BytesIO()
            with zipfile.ZipFile(data, "w") as archive:
                for file in package.files:
                    if ".." not in file.parts and file.suffix != ".pyc":
                        archive.writestr(str(file), b"" if file.name == "RECORD" else file.read_binary())
            wheels[f"{folder}/{name}-{package.version}-py3-none-any.whl"] = data.getvalue()
    return wheels


def backend(build="", extra=None):
    """The text of a build backend for `app`, which needs no download. `build` is a line that makes files, as hatch-vcs does."""
    needs = f"Provides-Extra: test\nRequires-Dist: {extra}; extra == 'test'\n" if extra else ""
    about = f"Metadata-Version: 2.1\nName: app\nVersion: 1\n{needs}"
    return f"""import os, zipfile
def build_editable(folder, *args, **options):
    {build}
    with zipfile.ZipFile(folder + "/app-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("app.pth", os.path.abspath("src"))
        wheel.writestr("app-1.dist-info/METADATA", {about!r})
        wheel.writestr("app-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("app-1.dist-info/RECORD", "")
    return "app-1-py3-none-any.whl"
"""
