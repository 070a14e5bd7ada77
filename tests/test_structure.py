"""The one file keeps its shape."""

import ast
import base64
import json
import re
import runpy
import sys
import zlib

import cortex_worker
from support.world import PRODUCT, PROJECT

SOURCE = PRODUCT.read_text(encoding="utf-8")
TREE = ast.parse(SOURCE, feature_version=(3, 9))
BANNERS = [(number, line[7:-5]) for number, line in enumerate(SOURCE.split("\n"), 1) if line.startswith("# ==== ")]
TITLES = [banner.partition(". ")[2] for _, banner in BANNERS]


def section_of(node):
    return sum(line < node.lineno for line, _ in BANNERS) - 1


def sections(first, last):
    return range(TITLES.index(first), TITLES.index(last) + 1)


def top_level_names():
    for node in TREE.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name, section_of(node)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            stored = [name for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)]
            yield from ((name.id, section_of(node)) for name in stored if not name.id.islower())


def test_the_docstring_lists_the_banners():
    assert [banner.partition(".")[0] for _, banner in BANNERS] == [str(n + 1) for n in range(len(BANNERS))]
    listed = re.findall(r"\d+\. [^;\n]+", cortex_worker.__doc__)
    assert listed == [banner for _, banner in BANNERS]


def test_a_section_uses_only_those_above_it():
    defined, early = dict(top_level_names()), set()
    for top in TREE.body:
        nodes = list(ast.walk(top))
        local = {node.arg for node in nodes if isinstance(node, ast.arg)}
        local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        local |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        used = {node.id for node in nodes if isinstance(node, ast.Name)} - local
        early |= {(TITLES[section_of(top)], name) for name in used if defined.get(name, -1) > section_of(top)}
    assert early == set()


def test_nothing_is_defined_and_never_used():
    functions = [node.name for node in ast.walk(TREE) if isinstance(node, ast.FunctionDef)]
    called_by_python = {"find_spec", "create_module", "exec_module"}
    names = {*dict(top_level_names()), *functions} - called_by_python
    used = {node.id for node in ast.walk(TREE) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    used |= {node.attr for node in ast.walk(TREE) if isinstance(node, ast.Attribute)}
    assert {name for name in names - used if not name.startswith("__")} == set()


def test_only_the_machine_layer_tests_the_platform():
    tests = [
        node
        for node in ast.walk(TREE)
        if isinstance(node, ast.Constant) and node.value in ("win32", "darwin", "nt", "linux")
    ]
    assert {section_of(node) for node in tests} <= set(sections("POSIX", "Service managers"))


def test_an_engines_name_is_in_its_own_section_only():
    for node in ast.walk(TREE):
        if isinstance(node, ast.Constant) and node.value in tuple(cortex_worker.ENGINES):
            assert TITLES[section_of(node)] == node.value


def test_the_embedded_library_is_the_vendored_one():
    embedded = json.loads(zlib.decompress(base64.b64decode(cortex_worker.WEBSOCKET_CLIENT)))
    assert embedded == runpy.run_path(str(PROJECT / "vendor/embed.py"))["vendored_files"](), "run vendor/embed.py"


def test_a_command_that_does_not_connect_loads_little(world):
    imports = world.run(sys.executable, "-I", "-S", "-X", "importtime", PRODUCT, "ls").err
    assert "argparse" in imports and not re.search(r"(?m)\| +(_cw_websocket|ssl|socket|subprocess|asyncio)$", imports)
