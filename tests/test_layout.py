"""The shape of the source, as docs/architecture.md describes it."""

import ast
from pathlib import Path

import pytest

from support import ROOT

PACKAGE = ROOT / "throttle"
LAYERS = ["_model", "_system", "_learning", "_ledger", "stores", "_engine", "_api"]
EDGES = ["http", "clients", "testing", "otel", "cli", "__main__"]
SOURCES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")
OTHERS_PRIVATE_NAMES = {"_asdict", "_replace", "_getframe", "_is_owned"}  # of the standard library

every_source = pytest.mark.parametrize("path", SOURCES, ids=lambda p: str(p.relative_to(PACKAGE)))


def parts_of(path):
    return path.relative_to(PACKAGE).with_suffix("").parts


def nodes_in(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, kind)]


def imported_by(path):
    """Yield the package's own modules that a file imports, anywhere in it."""
    for node in nodes_in(path, ast.ImportFrom):
        base = parts_of(path)[: -node.level] + tuple(filter(None, (node.module or "").split(".")))
        if node.level:
            is_package = not Path(PACKAGE, *base).with_suffix(".py").exists()
            yield from [(*base, name.name) for name in node.names] if is_package else [base]


def test_there_is_nothing_outside_the_layers_and_edges():
    assert {parts_of(path)[0] for path in SOURCES} == {*LAYERS, *EDGES}


@every_source
def test_a_folder_imports_only_those_above_it(path):
    own = parts_of(path)[0]
    above = LAYERS[: LAYERS.index(own)] if own in LAYERS else LAYERS
    above = [*above, *{"clients": ["http"], "__main__": ["cli"]}.get(own, ())]
    allowed = {"_model", "_learning", own} if own in ("_learning", "_ledger") else {*above, own}
    assert {module[0] for module in imported_by(path)} <= allowed


def test_imports_make_no_circle():
    left = {parts_of(path): set(imported_by(path)) for path in SOURCES}
    left["_model", "errors"].remove(("_model", "rule"))  # which it names only as a type
    while leaves := [name for name, imports in left.items() if not imports & left.keys()]:
        for name in leaves:
            del left[name]
    assert left == {}


@every_source
def test_no_module_reads_anothers_private_attribute(path):
    attributes = nodes_in(path, ast.Attribute)
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes_in(path, (ast.FunctionDef, ast.AsyncFunctionDef))}
    own |= {node.id for node in nodes_in(path, ast.Name) if isinstance(node.ctx, ast.Store)}
    read = {
        node.attr
        for node in attributes
        if node.attr[0] == "_" and node.attr[-1] != "_" and ast.unparse(node.value) != "self"
    }
    assert read - own - OTHERS_PRIVATE_NAMES == set()


def test_the_ledger_and_its_copy_match_file_for_file():
    python = {path.stem for path in (PACKAGE / "_ledger").glob("*.py")}
    lua = {path.stem for path in (PACKAGE / "stores" / "redis" / "lua").glob("*.lua")}
    assert python - lua == {"__init__", "algorithms", "meter"}  # which have no arithmetic
