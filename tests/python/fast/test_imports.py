"""The package's modules form layers."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import headrace

PACKAGE = Path(headrace.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
REFERENCES = {"transformers", "peft", "trl", "torch_geometric"}


def imports_of(path):
    """Also those inside functions, and those that only a type checker follows."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in {*MODULES, "headrace._engine"} else node.module


IMPORTS = {name: set(imports_of(path)) for name, path in MODULES.items()}


def test_no_module_depends_on_itself_through_others():
    order = list(TopologicalSorter(IMPORTS).static_order())  # A CycleError names the circle.
    assert order.index("headrace.text.answer") < order.index("headrace.text.codec")


def test_text_depends_on_no_other_subpackage_but_media():
    used = {each for name in MODULES if name.startswith("headrace.text") for each in IMPORTS[name]}
    own = ("headrace.text", "headrace.media")
    outside = {name for name in used & MODULES.keys() if not name.startswith(own)}
    assert outside == {"headrace.errors", "headrace.files"}


def test_the_product_never_imports_its_references():
    assert not REFERENCES & {name.split(".")[0] for names in IMPORTS.values() for name in names}
