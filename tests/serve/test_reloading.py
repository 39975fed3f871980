"""Files that change under a server. The tests poll in the place of its thread."""

import os
import shutil
import subprocess
import sys
import threading
import weakref

import httpx
import numpy as np
import onnx
import pytest
from starlette.testclient import TestClient

import calrt_async as calrt
from calrt_async.serve import create_app
from calrt_async.serve.loading import Loader
from calrt_async.serve.reloading import Reloader
from tests.serve.clients import HOST, calrt_serve, metric, wait_until
from tests.serve.models import scaling, tensor
from tests.support import decoders


def factor_of(client, name="m"):
    response = client.post(f"/v2/models/{name}/infer", json={"inputs": [tensor()]})
    assert response.status_code == 200, response.text
    return response.json()["outputs"][0]["data"][0]


class Following(Reloader):
    def __init__(self, runtime, *sources):
        self.said = []
        super().__init__(Loader(runtime, sources), self.said.append)
        self.client = TestClient(create_app(self.models))

    def settle(self):
        for _ in range(3):
            self.poll()
        return self.client


@pytest.fixture
def path(tmp_path):
    onnx.save(scaling(1), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def overwrite(path, model):
    """With the same size and time of modification, as `cp -p` can leave them."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        onnx.save(model, path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(path, model):
    onnx.save(model, new := path.with_name("new.onnx"))
    new.replace(path)


def save_external(model, path, location="weights"):
    (path.parent / location).unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)


@pytest.mark.parametrize("change", [overwrite, rename_over])
def test_a_changed_file_is_swapped_in_once(runtime, path, change):
    server = Following(runtime, path)
    assert (factor_of(server.settle()), server.said) == (1, [])
    change(path, scaling(2))
    assert (factor_of(server.settle()), server.said) == (2, ["Reloaded 'm'"])
    assert metric(server.settle(), "calrt_reloads_total", "m", "loaded") == 1


def test_links_that_are_swapped_as_kubernetes_does(runtime, tmp_path):
    def publish(factor):
        (version := tmp_path / f"..v{factor}").mkdir()
        save_external(scaling(factor), version / "m.onnx")
        (tmp_path / "..new").symlink_to(version.name)
        (tmp_path / "..new").replace(tmp_path / "..data")

    publish(1)
    for name in ("m.onnx", "weights"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    server = Following(runtime, tmp_path / "m.onnx")
    publish(2)
    assert factor_of(server.settle()) == 2


def test_what_does_not_load_leaves_the_old_model(runtime, path, caplog):
    server = Following(runtime, path)
    for count, spoil in enumerate([lambda: path.write_bytes(b"\xff"), path.unlink], 1):
        spoil()
        assert factor_of(server.settle()) == 1
        assert metric(server.settle(), "calrt_reloads_total", "m", "failed") == count
        assert metric(server.client, "calrt_model_stale", "m") == 1
    assert ["keeping 'm'" in record.message for record in caplog.records] == [True, True]
    onnx.save(scaling(2), path)
    assert factor_of(server.settle()) == 2
    assert metric(server.client, "calrt_model_stale", "m") == 0


def test_a_file_that_is_still_being_written_is_left_alone(runtime, path, caplog):
    server, data = Following(runtime, path), scaling(2).SerializeToString()
    with path.open("wb", buffering=0) as file:
        for start in range(0, len(data), 20):
            file.write(data[start : start + 20])
            server.poll()
    assert (factor_of(server.client), caplog.records) == (1, [])
    assert factor_of(server.settle()) == 2


def test_a_file_that_changes_during_its_load_is_loaded_again(runtime, path, monkeypatch):
    def load_again(self, source, original=Loader.load_again):
        monkeypatch.undo()
        models = original(self, source)
        rename_over(path, scaling(3))
        return models

    server = Following(runtime, path)
    monkeypatch.setattr(Loader, "load_again", load_again)
    rename_over(path, scaling(2))
    assert factor_of(server.settle()) == 1
    assert (factor_of(server.settle()), len(server.said)) == (3, 1)


def test_external_data_that_changes_alone_or_comes_late(runtime, path):
    save_external(scaling(1), path)
    server, weights = Following(runtime, path), np.eye(3, dtype=np.float32)
    (weights * 2).tofile(path.with_name("new"))
    path.with_name("new").replace(path.with_name("weights"))
    assert factor_of(server.settle()) == 2
    save_external(scaling(3), path, "other")
    path.with_name("other").unlink()
    assert factor_of(server.settle()) == 2
    (weights * 3).tofile(path.with_name("other"))
    assert factor_of(server.settle()) == 3


def test_a_calbin_whose_members_change(runtime, path):
    def write(**factors):
        members = {name: scaling(factor) for name, factor in factors.items()}
        calrt.Calbin.create(path.with_name("all.calbin"), members).close()

    write(a=1, b=2)
    server = Following(runtime, path, path.with_name("all.calbin"))
    write(b=3, c=4)
    client = server.settle()
    assert {name: factor_of(client, name) for name in server.models} == {"m": 1, "b": 3, "c": 4}
    write(b=5, m=6)  # That name is another file's.
    assert [factor_of(server.settle(), name) for name in "mbc"] == [1, 3, 4]


def test_work_in_progress_ends_on_the_old_generator_which_is_then_freed(runtime, tmp_path):
    server = Following(runtime, folder := decoders.write_folder(tmp_path / "chat"))
    (folder / "server.log").write_text("no part of the model")
    assert server.settle() and not server.said
    with server.models.using("chat") as old:
        stream = old.stream([0], max_tokens=600, ignore_eos=True)
        (folder / "config.json").write_text('{"max_position_embeddings": 100}')
        server.settle()
        assert server.models["chat"].context_length == 100
        assert len(list(stream)) == 600
    gone = weakref.ref(old._model)
    del old, stream
    server.poll()
    assert gone() is None
    shutil.rmtree(folder)
    assert metric(server.settle(), "calrt_model_stale", "chat") == 1
    decoders.write_folder(folder)
    server.settle()
    assert server.models["chat"].context_length == decoders.CONTEXT


def test_a_faulty_chat_template_does_not_replace_a_good_one(runtime, tmp_path, caplog):
    server = Following(runtime, folder := decoders.write_folder(tmp_path / "chat"))
    (folder / "chat_template.jinja").write_text("{% if")
    asked = {"model": "chat", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    assert server.settle().post("/v1/chat/completions", json=asked).status_code == 200
    assert metric(server.client, "calrt_model_stale", "chat") == 1
    assert list(Following(runtime, folder).models) == ["chat"]
    assert "'chat' is served for completions only" in caplog.text


TRUNCATING = """
import os, sys, numpy as np, calrt_async as calrt
from calrt_async.devices.manager import DeviceManager
from calrt_async.serve.loading import Loader
from calrt_async.serve.reloading import Reloader

def deploy(*args, original=DeviceManager.deploy, **options):
    os.truncate(sys.argv[2], 0)
    return original(*args, **options)

DeviceManager.deploy = deploy
with calrt.Runtime(threads=1) as runtime:
    model = Reloader(Loader(runtime, [sys.argv[1]]), print).models["m"]
    runtime.device().reset().result()  # which has the weights read again
    print(model.infer_sync(np.ones((1, 512), np.float32))["y"].mean())
"""


@pytest.mark.parametrize("large", ["m.onnx", "weights"])
def test_truncating_a_mapped_file_in_mid_load_does_no_harm(path, large):
    (onnx.save if large == path.name else save_external)(scaling(2, 512), path)
    command = [sys.executable, "-c", TRUNCATING, path, path.with_name(large)]
    assert subprocess.check_output(command, text=True).strip() == "2.0"


def test_the_command_reloads_under_load_without_a_failed_request(path):
    seen, done = [], threading.Event()

    def ask():
        while not done.wait(0.005):
            seen.append(web.post("/v2/models/m/infer", json={"inputs": [tensor()]}).json())

    with (
        calrt_serve(path, "--reload", "--threads=1") as server,
        httpx.Client(base_url=f"http://{HOST}:{server.port}", trust_env=False) as web,
    ):
        (caller := threading.Thread(target=ask)).start()
        try:
            wait_until(lambda: seen)
            overwrite(path, scaling(2))
            wait_until(lambda: seen[-1]["outputs"][0]["data"][0] == 2)
        finally:
            done.set()
            caller.join()
        server.terminate()
        assert (server.wait(60), server.stdout.read().strip()) == (0, "Reloaded 'm'")
    factors = [answer["outputs"][0]["data"][0] for answer in seen]
    assert factors == sorted(factors) and factors[0] == 1
