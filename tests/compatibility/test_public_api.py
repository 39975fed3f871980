"""Nothing that a release offered may go. docs/compatibility.md says what is public.

`python -m tests.compatibility.test_public_api` records additions.
"""

import dis
import enum
import importlib
import inspect
import json
from pathlib import Path

import attrs
import pytest
import typer

import calrt_async as calrt
import calrt_emu
import calrt_pcie_sim
import calrt_usb_sim
from calrt_async import cli
from calrt_async.api.load_arguments import LoadArguments
from calrt_async.backend import hookspecs
from calrt_async.serve import create_app
from calrt_zynqmp.settings import Settings as ZynqmpSettings
from tests.compatibility.public_members import CONTROLS, MEMBERS

RECORD = Path(__file__).with_name("public_api.json")
MODULES = [
    "calrt_async",
    *(f"calrt_async.{name}" for name in ("backend", "kit", "onnx_backend", "operators", "serve")),
    "calrt_async.ort",
    "calrt_async.ort.capi.onnxruntime_pybind11_state",
    "calrt_xg",
    "calrt_zynqmp.driver",
]
OPTIONAL_MODULE = "calrt_async.serve.ray"
LISTED = {
    getattr(importlib.import_module(module), name): listed.split()
    for module, classes in MEMBERS.items()
    for name, listed in classes.items()
}


def parameters(function):
    """Each is "name", with "*" before it if keyword-only and "=" after it if optional."""
    return [
        "*" * (p.kind is p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def public_members(cls):
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    if cls.__name__.endswith("Args"):
        return ["__init__", *attrs.fields_dict(cls)]
    return LISTED.get(cls, [])


def attributes(cls):
    """What an instance has: what its classes define or annotate, and their constructors assign."""
    found = set(dir(cls))
    for base in cls.__mro__:
        found.update(inspect.get_annotations(base))
        if inspect.isfunction(base.__init__):
            code = dis.get_instructions(base.__init__)
            found.update(step.argval for step in code if step.opname == "STORE_ATTR")
    return found


def members(name, cls, listed):
    missing = set(listed) - attributes(cls)
    assert not missing, f"{name} lacks {sorted(missing)}"
    found = {name: parameters(cls) if "__init__" in listed else []}
    for member in set(listed) - {"__init__"}:
        value = getattr(cls, member, None)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        found[f"{name}.{member}"] = parameters(value) if is_method else []
    return found


def exports(module_name):
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        value, qualified = getattr(module, name), f"{module_name}.{name}"
        if inspect.isclass(value):
            found |= members(qualified, value, public_members(value))
        else:
            found[qualified] = parameters(value) if inspect.isfunction(value) else []
    return found


def command_line():
    found = {}
    for name in cli.COMMANDS:
        app = typer.Typer(add_completion=False)
        app.command()(importlib.import_module(f"calrt_async.cli.commands.{name}").command)
        found[f"calrt {name}"] = [
            flag.replace("-", "*-", flag.startswith("-")) + "=" * (not option.required)
            for option in typer.main.get_command(app).params
            for flag in (*option.opts, *option.secondary_opts)
        ]
    return found


def backends():
    found = {}
    simulated = (calrt_emu.backend, calrt_pcie_sim.backend, calrt_usb_sim.backend)
    settings = {each.name: each.settings_class for each in simulated} | {"zynqmp": ZynqmpSettings}
    with calrt.Runtime() as runtime:
        for name, cls in settings.items():
            found[f"settings of {name}"] = [f"*{field.name}=" for field in attrs.fields(cls)]
            simulator = type(runtime.device(name).simulator)
            found |= members(f"simulator of {name}", simulator, CONTROLS[name].split())
    return found


def offered():
    found = command_line() | backends()
    for module in MODULES:
        found |= exports(module)
    found["options of Runtime.load"] = [f"*{name}=" for name in LoadArguments.__annotations__]
    found |= {f"hook {n}": parameters(f) for n, f in vars(hookspecs).items() if n[:6] == "calrt_"}
    routes = create_app({}).routes
    return found | {f"{method} {route.path}": [] for route in routes for method in route.methods}


def accepts(new, old):
    """Whether every call that suited the parameters `old` suits `new`."""
    old_places, new_places = ([p.rstrip("=") for p in ps if p[0] != "*"] for ps in (old, new))
    was, now = ({p.strip("*="): p.endswith("=") for p in ps} for ps in (old, new))
    kept = new_places[: len(old_places)] == old_places and was.keys() <= now.keys()
    return kept and all(optional or was.get(name) is False for name, optional in now.items())


def breaks(recorded, current):
    def is_kept(name, old):
        if name.startswith("hook "):  # plugins take any of a hook's arguments, by name
            return set(old) <= set(current[name])
        return accepts(current[name], old)

    return [name for name, old in recorded.items() if name not in current or not is_kept(name, old)]


def read_record(*, optional):
    recorded = json.loads(RECORD.read_text("utf-8"))
    return {name: old for name, old in recorded.items() if (OPTIONAL_MODULE in name) == optional}


def test_nothing_public_is_lost():
    assert breaks(read_record(optional=False), offered()) == []


def test_nothing_public_is_lost_on_ray():
    pytest.importorskip("ray.serve", reason="needs the ray extra")
    assert breaks(read_record(optional=True), exports(OPTIONAL_MODULE)) == []


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        (["a", "b=", "c=", "*k=", "*more="], True),
        (["a=", "b=", "k="], True),
        (["b=", "a", "*k="], False),
        (["a", "b", "*k="], False),
        (["a", "*b=", "*k="], False),
        (["a", "b="], False),
        (["a", "b=", "*k=", "*needed"], False),
    ],
)
def test_what_counts_as_a_break(new, kept):
    assert (breaks({"f": ["a", "b=", "*k="]}, {"f": new}) == []) == kept


if __name__ == "__main__":
    current = offered() | exports(OPTIONAL_MODULE)
    if RECORD.exists() and (lost := breaks(json.loads(RECORD.read_text("utf-8")), current)):
        raise SystemExit(f"this would break: {', '.join(lost)}")
    lines = [f"  {json.dumps(name)}: {json.dumps(current[name])}" for name in sorted(current)]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
