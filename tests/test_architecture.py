"""The folders, the layer table in the docs and the import contract show the same layers."""

import graphlib
import pkgutil
import re
import tomllib
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]
LINTER = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]


def test_the_docs_the_contract_and_the_folders_agree():
    (contract,) = [each for each in LINTER["contracts"] if each["type"] == "layers"]
    enforced = [set(layer.split(" | ")) for layer in contract["layers"]]
    section = (ROOT / "docs/architecture.md").read_text("utf-8").split("\n## ")[1]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert [set(re.findall(r"\w+", cell)) for cell in cells] == enforced
    present = {module.name for module in pkgutil.iter_modules([ROOT / "calrt_async"])}
    assert present == set().union(*enforced)


def test_no_module_is_in_an_import_circle():
    """Counting local imports and those for type checking.

    import-linter compares siblings, and so misses a circle through a package's `__init__`.
    """
    graph = grimp.build_graph(*LINTER["root_packages"], cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)
