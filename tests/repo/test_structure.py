"""The one file keeps its shape."""

import ast
import base64
import json
import os
import re
import runpy
import sys
import zlib

import mypy.build
import mypy.nodes
import mypy.options
import mypy.types

import cortex_worker
from support.structure import Structure
from support.world import PRODUCT, PROJECT

FILE = Structure(PRODUCT.read_text(encoding="utf-8"))
TREE = FILE.tree
CALLED_BY_PYTHON = {"find_spec", "create_module", "exec_module"}


def test_the_map_lists_the_sections_and_each_banner_says_what_it_uses():
    is_current = FILE.source == FILE.with_headings_rewritten()
    assert is_current, "run tests/support/structure.py"


def test_a_section_uses_only_those_above_it():
    order = FILE.titles.index
    assert {(user, name) for user, name in FILE.foreign_names() if order(FILE.defined[name]) > order(user)} == set()


def test_a_name_with_an_underscore_is_private_to_its_section():
    assert {(user, name) for user, name in FILE.foreign_names() if name.startswith("_") and name[1] != "_"} == set()


def test_a_method_with_an_underscore_is_called_on_self_alone():
    attributes = [node for node in ast.walk(TREE) if isinstance(node, ast.Attribute) and node.attr.startswith("_")]
    ours = {node.name for node in ast.walk(TREE) if isinstance(node, ast.FunctionDef) and node.name[:2] != "__"}
    assert [ast.unparse(node) for node in attributes if node.attr in ours and ast.unparse(node.value) != "self"] == []


def is_compressed(node):
    if isinstance(node, ast.Assign):
        return len(node.targets) > 1 or (isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple))
    if isinstance(node, ast.IfExp):
        return any(isinstance(inner, ast.IfExp) for inner in ast.walk(node) if inner is not node)
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult) and isinstance(node.left, ast.List)


def test_the_code_is_written_out():
    """One assignment to a line, no conditional expression inside another, and no `[x] * flag`."""
    assert [f"{node.lineno}: {ast.unparse(node)}" for node in ast.walk(TREE) if is_compressed(node)] == []


def test_nothing_is_defined_and_never_used():
    functions = [node.name for node in ast.walk(TREE) if isinstance(node, ast.FunctionDef)]
    commands = {declared.action.__name__ for declared in cortex_worker.COMMANDS.values()}
    names = {*FILE.defined, *functions} - CALLED_BY_PYTHON - commands
    used = {node.id for node in ast.walk(TREE) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    used |= {node.attr for node in ast.walk(TREE) if isinstance(node, ast.Attribute)}
    assert {name for name in names - used if not name.startswith("__")} == set()


def classes_of(hint):
    """The classes in which an attribute is looked up, on a value of this type."""
    hint = mypy.types.get_proper_type(hint)
    if isinstance(hint, mypy.types.Instance):
        return [hint.type]
    if isinstance(hint, mypy.types.UnionType):
        return [found for item in hint.items for found in classes_of(item)]
    if isinstance(hint, mypy.types.TupleType):
        return classes_of(hint.partial_fallback)
    if isinstance(hint, mypy.types.TypeType):
        return classes_of(hint.item)
    if isinstance(hint, mypy.types.TypeVarType):
        return classes_of(hint.upper_bound)
    if isinstance(hint, mypy.types.FunctionLike) and hint.is_type_obj():
        return [hint.type_object()]
    return []


def test_no_dead_method_hides_behind_a_name_that_another_class_uses():
    """Goes by the type that mypy gives each receiver. A call on an `Any` counts for no class."""
    options = mypy.options.Options()
    options.export_types = True
    options.preserve_asts = True
    options.cache_dir = os.devnull
    checked = mypy.build.build([mypy.build.BuildSource(str(PRODUCT), "cortex_worker")], options)
    symbols = [symbol.node for symbol in checked.files["cortex_worker"].names.values()]
    ours = [node for node in symbols if isinstance(node, mypy.nodes.TypeInfo) and node.module_name == "cortex_worker"]

    used = set()
    for node in checked.types:
        if isinstance(node, mypy.nodes.MemberExpr):
            for receiver in classes_of(checked.types.get(node.expr)):
                heirs = [heir for heir in ours if receiver in heir.mro]
                used |= {(heir.get_containing_type_info(node.name), node.name) for heir in heirs}
        elif isinstance(node, mypy.nodes.SuperExpr):
            used |= {(base, node.name) for base in node.info.mro[1:]}

    dead = []
    for owner in ours:
        called_by_library = CALLED_BY_PYTHON | {name for base in owner.mro if base not in ours for name in base.names}
        for name, symbol in owner.names.items():
            is_method = isinstance(symbol.node, (mypy.nodes.FuncBase, mypy.nodes.Decorator))
            if not is_method or symbol.plugin_generated or name.startswith("__") or name in called_by_library:
                continue
            if (owner, name) not in used:
                dead.append(f"{owner.name}.{name}")
    assert not dead, " ".join(dead)


def tells_the_platform(node):
    if isinstance(node, ast.Constant):
        return node.value in ("win32", "darwin", "nt", "linux")
    if isinstance(node, ast.Attribute):
        return ast.unparse(node) in ("sys.platform", "os.name", "os.uname", "SYSTEM.name", "platform.system")
    if isinstance(node, ast.alias):
        return node.name == "platform"
    return isinstance(node, ast.Name) and node.id in ("Posix", "Linux", "MacOS", "Windows")


def only_reported(node):
    """The parts of this node that are only put into a text or a record."""
    if isinstance(node, ast.FormattedValue):
        return [node.value]
    return node.values if isinstance(node, ast.Dict) else []


def test_only_the_system_part_tests_the_platform():
    outside = [top for top in TREE.body if FILE.part_of.get(FILE.section_of(top)) != "System"]
    nodes = [node for top in outside for node in ast.walk(top)]
    reported = [part for node in nodes for part in only_reported(node) if ast.unparse(part) == "SYSTEM.name"]
    assert [ast.unparse(node) for node in nodes if tells_the_platform(node) and node not in reported] == []


def test_an_engines_name_is_in_its_own_section_only():
    for node in ast.walk(TREE):
        if isinstance(node, ast.Constant) and node.value in tuple(cortex_worker.ENGINES):
            assert FILE.section_of(node) == node.value


def test_the_embedded_library_is_the_vendored_one():
    embedded = json.loads(zlib.decompress(base64.b64decode(cortex_worker.WEBSOCKET_CLIENT)))
    assert embedded == runpy.run_path(str(PROJECT / "vendor/embed.py"))["vendored_files"](), "run vendor/embed.py"


def test_a_command_that_does_not_connect_loads_little(world):
    imports = world.run(sys.executable, "-I", "-S", "-X", "importtime", PRODUCT, "ls").err
    assert "argparse" in imports
    assert not re.search(r"(?m)\| +(_cw_websocket|ssl|socket|subprocess|asyncio)$", imports)
