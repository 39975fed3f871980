from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Annotated, Any

import attrs
import typer

from calrt_async import Runtime
from calrt_async.api.model_info import describe_model
from calrt_async.bench.text import ABSENT, Table, byte_size, dtype_name, percent
from calrt_async.cli import models, options, terminal
from calrt_async.cli.runtimes import open_runtime
from calrt_async.cli.shapes import InputShapes
from calrt_async.core.graph import ModelSource, Node
from calrt_async.core.tensors import Shape, TensorInfo
from calrt_async.devices.input_checks import describe
from calrt_async.devices.placement import HOST, NodePlacement
from calrt_async.engine.numpy_nodes import find_numpy_nodes
from calrt_async.engine.program import compile_graph
from calrt_async.errors import DeviceError, ModelError, UnsupportedError
from calrt_async.formats.sources import model_names


@attrs.frozen(kw_only=True)
class OnDevice:
    """What loading the model showed. `shapes` are those for which the arena and MACs hold."""

    device: str
    failure: str | None = None
    shapes: Mapping[str, Shape] | None
    arena_bytes: int | None = None
    mac_share: float | None = None
    crossings: int | None = None
    nodes: Sequence[NodePlacement] = ()


def command(
    model: options.Model,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=1,3,224,224",
            help="Size the arena for this input shape or named dimension. Repeatable.",
        ),
    ] = None,
    name: options.ModelName = None,
    device: options.Device = None,
    nodes: Annotated[bool, typer.Option("--nodes", help="List every node's placement.")] = False,
    host_nodes: options.HostNodes = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's inputs, outputs, operators and sizes, and its placement on a device.

    For a calbin, this shows each of its models.
    """
    with open_runtime(None, settings) as runtime:
        target = runtime.device(device).name
        path = models.locate(model)
        documents = []
        members: Sequence[str | None] = [name] if name else model_names(path) or [None]
        shares = models.share_host_nodes([(path, member) for member in members], host_nodes)
        for member, share in zip(members, shares, strict=True):
            with terminal.progress(f"Loading {member or path.name}"):
                source = models.read(path, member)
                shapes = _settled(source, shape or ())
                loaded = _load(runtime, source, target, shapes, share)
                in_numpy = _in_numpy(runtime, _with_shapes(source, shapes))
            if as_json:
                documents.append(_document(source, loaded, in_numpy))
            else:
                _print_model(source, in_numpy)
                _print_placement(loaded, every_node=nodes)
    if as_json:
        terminal.print_json({"models": documents})


def _settled(source: ModelSource, shape: Sequence[str]) -> dict[str, Shape]:
    inputs = source.graph.inputs
    given = InputShapes({info.name: info for info in inputs}, shape)
    return {x.name: settled for x in inputs if (settled := given.settle(x)) is not None}


def _load(
    runtime: Runtime,
    source: ModelSource,
    device: str,
    shapes: dict[str, Shape],
    host_nodes: list[str],
) -> OnDevice:
    is_settled = len(shapes) == len(source.graph.inputs)
    result = OnDevice(device=device, shapes=shapes if is_settled else None)
    try:
        model = runtime.load_sync(
            _with_shapes(source, shapes), device=device, host_nodes=host_nodes
        )
        placement = model.placement
        result = attrs.evolve(
            result,
            arena_bytes=model.info.activation_bytes,
            mac_share=placement.device_share,
            crossings=placement.crossings,
            nodes=tuple(placement),
        )
        model.unload().result()
    except (UnsupportedError, ModelError, DeviceError) as error:
        return attrs.evolve(result, failure=str(error))
    return result


def _with_shapes(source: ModelSource, shapes: Mapping[str, Shape]) -> ModelSource:
    """An arena has a size only once the inputs have."""
    inputs = tuple(attrs.evolve(x, shape=shapes.get(x.name, x.shape)) for x in source.graph.inputs)
    return attrs.evolve(source, graph=attrs.evolve(source.graph, inputs=inputs))


def _in_numpy(runtime: Runtime, source: ModelSource) -> dict[str, int] | None:
    """None if the engine cannot run the model."""
    try:
        program = compile_graph(source.graph, operators=runtime._manager.operators())
    except (UnsupportedError, ModelError):
        return None
    with closing(program):
        return _operators(find_numpy_nodes(program))


def _operators(nodes: Iterable[Node]) -> dict[str, int]:
    names = (f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes)
    return dict(Counter(names).most_common())


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items())


def _document(
    source: ModelSource, loaded: OnDevice, in_numpy: dict[str, int] | None
) -> dict[str, Any]:
    info = describe_model(source)
    return {
        "name": info.name,
        "producer": info.producer,
        "inputs": [_tensor_document(tensor) for tensor in info.inputs],
        "outputs": [_tensor_document(tensor) for tensor in info.outputs],
        "csrs": info.csrs,
        "node_count": info.node_count,
        "operators": _operators(source.graph.walk()),
        "numpy_operators": in_numpy,
        "parameter_bytes": info.parameter_bytes,
        "placement": attrs.asdict(loaded),
    }


def _tensor_document(tensor: TensorInfo) -> dict[str, Any]:
    return attrs.asdict(tensor) | {"dtype": dtype_name(tensor.dtype)}


def _print_model(source: ModelSource, in_numpy: dict[str, int] | None) -> None:
    info = describe_model(source)
    facts = [
        ("Model", info.name),
        ("Producer", info.producer),
        ("Parameters", byte_size(info.parameter_bytes)),
        ("Nodes", f"{info.node_count:,}"),
        ("Operators", _listed(_operators(source.graph.walk()))),
        ("In numpy", "" if in_numpy is None else _listed(in_numpy) or "none"),
    ]
    terminal.print_facts((name, value) for name, value in facts if value)
    rows = [("csr" if x.name in info.csrs else "input", x.name, _type(x)) for x in info.inputs]
    rows += [("output", y.name, _type(y)) for y in info.outputs]
    terminal.print_table(Table(title="Tensors", columns=("role", "name", "type"), rows=rows))
    terminal.say("")


def _type(tensor: TensorInfo) -> str:
    quantization = tensor.quantization
    if quantization is None:
        return describe(tensor)
    if quantization.axis is not None:
        return f"{describe(tensor)}, quantized along axis {quantization.axis}"
    scale, zero_point = quantization.scale[0], quantization.zero_point[0]
    return f"{describe(tensor)}, scale {scale:.6g}, zero point {zero_point}"


def _print_placement(loaded: OnDevice, *, every_node: bool) -> None:
    if loaded.failure is not None:
        terminal.print_facts([("Device", loaded.device), ("Cannot run", loaded.failure)])
        return
    on_host = [node for node in loaded.nodes if node.device == HOST]
    on_device = len(loaded.nodes) - len(on_host)
    facts = [
        ("Device", loaded.device),
        ("Arena", _arena(loaded)),
        ("Placement", f"{on_device:,} of {len(loaded.nodes):,} nodes on the device"),
    ]
    if on_host:
        facts.append(("MACs on it", percent(loaded.mac_share)))
        facts.append(("Crossings", f"{loaded.crossings} tensors a request"))
    terminal.print_facts(facts)

    if every_node:
        rows = [
            (x.name, x.op_type, x.device, ABSENT if x.macs is None else f"{x.macs:,}", x.reason)
            for x in loaded.nodes
        ]
        columns = ("node", "operator", "runs on", "MACs", "why")
        terminal.print_table(Table(title="Nodes", columns=columns, rows=rows, numeric=(3,)))
    elif on_host:
        groups = Counter((node.op_type, node.reason) for node in on_host).most_common()
        terminal.print_table(
            Table(
                title="Fallback to the host",
                columns=("operator", "nodes", "why"),
                rows=[(op_type, str(count), reason) for (op_type, reason), count in groups],
                numeric=(1,),
            )
        )


def _arena(loaded: OnDevice) -> str:
    if loaded.shapes is None:
        return "depends on the inputs; give --shape"
    if loaded.arena_bytes is None:
        return "not known before a run on this device"
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in loaded.shapes.items())
    return byte_size(loaded.arena_bytes) + (f" for {shapes}" if shapes else "")
