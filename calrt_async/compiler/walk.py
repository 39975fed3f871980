"""The one walk through a graph whose input shapes are known, which also decides its branches."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from calrt_async.compiler.draft import Call, Draft
from calrt_async.compiler.failures import Blame, raise_for
from calrt_async.core.graph import Node
from calrt_async.errors import ModelError
from calrt_async.ops.control import branch_for


class Walk:
    """Fills `known`, by value name. Subclasses choose what there is to know of a value."""

    def __init__(self, known: dict[str, Any], blame: Blame = ModelError) -> None:
        self.known, self.blame = known, blame
        self.tables = [known]
        """All that is kept by value name. An If's outputs get its branch's entries in each."""

    def visit(self, call: Call) -> Sequence[Any]:
        """What follows from `known` for the outputs of any call but an If."""
        raise NotImplementedError

    def condition(self, known: Any) -> Any:
        """The array that an If's input holds."""
        return known.value

    def fail(self, node: Node, error: Exception) -> NoReturn:
        raise_for(node, error, self.blame)

    def enter(self, draft: Draft) -> None:
        self.run(draft.calls)

    def run(self, calls: Iterable[Call]) -> None:
        for call in calls:
            try:
                if call.bodies and call.node.op_type == "If":
                    self.take_branch(call)
                    continue
                results = self.visit(call)
                for index, name in enumerate(call.outputs):
                    if name:
                        if index >= len(results):
                            raise ModelError(f"it gives only {len(results)} outputs")
                        self.known[name] = results[index]
            except Exception as error:
                self.fail(call.node, error)

    def take_branch(self, call: Call) -> None:
        branch = call.bodies[branch_for(self.condition(self.known[call.inputs[0]]))]
        self.enter(branch)
        for name, result in zip(call.outputs, branch.outputs, strict=False):
            for table in self.tables:
                if name and result in table:
                    table[name] = table[result]
