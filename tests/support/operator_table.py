"""Writes the support table of docs/operators.md, from the registry, ONNX's schemas and planning."""

import re
from collections import defaultdict
from pathlib import Path
from unittest import mock

import onnx

from benchmarks.operator_cases import CASES
from calrt_async.engine.numpy_nodes import find_numpy_nodes
from calrt_async.formats.onnx_contrib import BODIES, CONTRIB_DOMAIN
from calrt_async.ops.registry import OperatorRegistry
from calrt_async.planning import kernel_set
from calrt_async.planning.lowering.lookup import LOWERINGS
from tests.support.engine import compile_model

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
ONNX_RELEASE = "onnx " + ".".join(onnx.__version__.split(".")[:2])
OLDEST_OPSET = 7
EXPANDED, MISSING = "Expanded from their ONNX functions", "Not supported"


def stays_in_numpy(domain, name):
    """By the plan for its usual case in the benchmark, or failing that, by its class."""
    case = next((c for c in CASES if (c.domain, c.op_type) == (domain, name)), None)
    if case is None:
        cls = OperatorRegistry().find(domain, name, onnx.defs.onnx_opset_version())
        return cls is not None and cls not in LOWERINGS
    # Nothing runs, so no kernel need be compiled.
    with mock.patch.object(kernel_set, "load_kernels", lambda names: dict.fromkeys(names, 1)):
        return bool(find_numpy_nodes(compile_model(case.build()[0])))


def marked(domain, name):
    return name + "†" * stays_in_numpy(domain, name)


def rows():
    """Operator names by heading. An operator is missing if any of its versions is."""
    registry, versions, found = OperatorRegistry(), defaultdict(list), defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        versions[schema.domain, schema.name].append(schema.since_version)
    for (domain, name), opsets in versions.items():
        oldest, shown = 1 if domain else OLDEST_OPSET, marked(domain, name)
        for opset in {max(opset, oldest) for opset in opsets}:
            schema = onnx.defs.get_schema(name, opset, domain)
            if cls := registry.find(domain, name, opset):
                found[f"`{domain}`" if domain else cls.__module__.split(".")[-1].title()].add(shown)
            elif schema.has_function or schema.has_context_dependent_function:
                found[EXPANDED].add(shown)
            elif not schema.deprecated:
                has_others = registry.implements(domain, name, max(opsets))
                found[MISSING].add(f"{name} (version {opset})" if has_others else name)
    contributed = {*BODIES, *(x.name for x in registry.describe() if x.domain == CONTRIB_DOMAIN)}
    found[f"`{CONTRIB_DOMAIN}`"] = {marked(CONTRIB_DOMAIN, name) for name in contributed}
    return found


def page():
    found = rows()
    order = sorted(found, key=lambda row: (row == MISSING, row[0] == "`", row == EXPANDED, row))
    lines = [f"As of {ONNX_RELEASE}.", "", "| Family or domain | Operators |", "| --- | --- |"]
    lines += [
        f"| {row} | {', '.join(sorted(found[row], key=lambda name: name.rstrip('†')))} |"
        for row in order
    ]
    generated = re.compile(r"(<!-- Generated .*?-->\n).*?(<!-- End)", re.DOTALL)
    table = "\n".join(lines)
    return generated.sub(rf"\1\n{table}\n\n\2", PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
