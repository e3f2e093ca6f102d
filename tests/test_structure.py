"""Rules that the whole source keeps, so that a reader can predict what a line does.

Behaviour never depends on who is calling, on what a method's code mentions, or on where a class is
installed. An object keeps its class, and looks its attributes up as Python always does.
"""

import ast
import collections
import functools
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAX_CONTEXT_VARIABLES = 5
STACK = {"_getframe", "currentframe", "getouterframes", "extract_stack", "walk_stack", "f_back"}
STACK |= {"inspect.stack", "format_stack"}
BYTECODE = {"co_code", "co_names", "co_consts", "get_instructions", "Bytecode", "getclosurevars"}
INSTALL_FOLDERS = {"site-packages", "dist-packages", "getsitepackages", "purelib", "platlib"}


@functools.cache
def source_nodes():
    """Each node of the source, with its file and the outermost function or method that holds it."""
    files = (
        f
        for top in ("rlcore", "hooks", "wrappers", "experiments")
        for f in (ROOT / top).rglob("*.py")
    )
    return [
        found
        for file in sorted(files)
        for found in nodes_in(ast.parse(file.read_text(encoding="utf-8")), file.relative_to(ROOT))
    ]


def nodes_in(tree, file, function=None):
    for node in ast.iter_child_nodes(tree):
        yield node, f"{file}: {function or 'outside any function'}"
        name = node.name if isinstance(node, ast.FunctionDef) else None
        yield from nodes_in(node, file, function or name)


def names_used_by(node):
    match node:
        case ast.Attribute(value=ast.Name(id=owner), attr=name):
            return {name, f"{owner}.{name}"}
        case ast.Attribute(attr=name) | ast.Name(id=name) | ast.FunctionDef(name=name):
            return {name}
        case ast.Constant(value=str(text)):
            return {text, *text.split("/")}
    return set()


def assigns_a_class(node):
    match node:
        case ast.Attribute(attr="__class__" | "__bases__", ctx=ast.Store()):
            return True
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments):
            return "setattr" in name and any("__class__" in names_used_by(one) for one in arguments)
    return False


def replaces_attribute_lookup(node):
    is_a_call_of_pythons_own = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
    return "__getattribute__" in names_used_by(node) and not is_a_call_of_pythons_own


def uses_any_of(names):
    return lambda node: bool(names & names_used_by(node))


FORBIDDEN = {
    "reading the call stack": (uses_any_of(STACK), "sys._getframe(1)"),
    "assigning a class": (assigns_a_class, "object.__setattr__(self, '__class__', other)"),
    "replacing attribute lookup": (replaces_attribute_lookup, "cls.__getattribute__ = watch"),
    "asking where code is installed": (uses_any_of(INSTALL_FOLDERS), "'/site-packages/' in path"),
}


def places_where(is_so):
    return sorted({place for node, place in source_nodes() if is_so(node)})


@pytest.mark.parametrize("rule", FORBIDDEN)
def test_the_source_is_free_of(rule):
    is_broken_by, example = FORBIDDEN[rule]
    assert any(map(is_broken_by, ast.walk(ast.parse(example))))
    assert places_where(is_broken_by) == []


def test_only_one_function_reads_code_objects():
    assert len(places := places_where(uses_any_of(BYTECODE))) == 1, places


def test_there_are_few_context_variables():
    made = [
        place
        for node, place in source_nodes()
        if isinstance(node, ast.Call) and "ContextVar" in ast.unparse(node.func)
    ]
    assert len(made) <= MAX_CONTEXT_VARIABLES, made


def test_no_two_classes_share_a_name():
    places = collections.defaultdict(list)
    for node, place in source_nodes():
        if isinstance(node, ast.ClassDef):
            places[node.name].append(place)
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
