"""Writes the support table of docs/operators.md, from the registry and ONNX's schemas."""

import re
from collections import defaultdict
from pathlib import Path

import onnx

from calrt_async.formats.onnx_contrib import BODIES, CONTRIB_DOMAIN
from calrt_async.ops.registry import OperatorRegistry

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
ONNX_RELEASE = "onnx " + ".".join(onnx.__version__.split(".")[:2])
OLDEST_OPSET = 7
EXPANDED, MISSING = "Expanded from their ONNX functions", "Not supported"


def rows():
    """Operator names by heading. An operator is missing if any of its versions is."""
    registry, versions, found = OperatorRegistry(), defaultdict(list), defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        versions[schema.domain, schema.name].append(schema.since_version)
    for (domain, name), opsets in versions.items():
        oldest = 1 if domain else OLDEST_OPSET
        for opset in {max(opset, oldest) for opset in opsets}:
            schema = onnx.defs.get_schema(name, opset, domain)
            if cls := registry.find(domain, name, opset):
                found[f"`{domain}`" if domain else cls.__module__.split(".")[-1].title()].add(name)
            elif schema.has_function or schema.has_context_dependent_function:
                found[EXPANDED].add(name)
            elif not schema.deprecated:
                has_others = registry.implements(domain, name, max(opsets))
                found[MISSING].add(f"{name} (version {opset})" if has_others else name)
    found[f"`{CONTRIB_DOMAIN}`"] = set(BODIES) | {
        info.name for info in registry.describe() if info.domain == CONTRIB_DOMAIN
    }
    return found


def page():
    found = rows()
    order = sorted(found, key=lambda row: (row == MISSING, row[0] == "`", row == EXPANDED, row))
    lines = [f"As of {ONNX_RELEASE}.", "", "| Family or domain | Operators |", "| --- | --- |"]
    lines += [f"| {row} | {', '.join(sorted(found[row]))} |" for row in order]
    generated = re.compile(r"(<!-- Generated .*?-->\n).*?(<!-- End)", re.DOTALL)
    table = "\n".join(lines)
    return generated.sub(rf"\1\n{table}\n\n\2", PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
