"""Packages as registries serve them, made by hand, so that an install needs no network. Each is {path: bytes}."""

import io
import json
import tarfile
import zipfile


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
