"""The body of test_ray.py, which prepares the environment that this must be run in."""

import asyncio
import contextlib
import ipaddress
import os
import socket
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import onnx
import openai
import psutil
import pytest
import ray
import tritonclient.http as triton
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.schema import ServeInstanceDetails
from tritonclient.utils import InferenceServerException

import calrt_async as calrt
from calrt_async.serve.ray import _Replica, create_deployment
from tests.serve import models
from tests.serve.clients import metric, openai_client, wait_until
from tests.support import decoders, embedders

rng = np.random.default_rng(0)


def keep_worker_on_loopback():
    """Serve gives each replica a gRPC port on every interface, and has no setting against it."""
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )


def replica_pids():
    controller = serve.context._get_global_client()
    details = ServeInstanceDetails(**controller.get_serve_details())
    replicas = details.applications["default"].deployments["calrt"].replicas
    return {replica.pid for replica in replicas if replica.state == "RUNNING"}


async def check_by_handle(handle):
    x = rng.standard_normal((2, 3), np.float32)
    outputs = await handle.infer.remote({"x": x})
    np.testing.assert_allclose(outputs["y"], x @ models.WEIGHTS, atol=1e-5)


def check_by_http(port):
    x = rng.standard_normal((50_000, 3), np.float32)  # an answer that goes out in several steps
    tensor = triton.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x)
    with triton.InferenceServerClient(f"127.0.0.1:{port}/ml") as client:
        assert client.is_server_ready()
        assert client.get_model_metadata("linear")["inputs"][0]["shape"] == [-1, 3]
        y = client.infer("linear", [tensor]).as_numpy("y")
        np.testing.assert_allclose(y, x @ models.WEIGHTS, atol=1e-5)
        with pytest.raises(InferenceServerException, match="no output 'z'"):
            client.infer("linear", [tensor], outputs=[triton.InferRequestedOutput("z")])


def check_text(port):
    url = f"http://127.0.0.1:{port}/ml"
    asked = {"model": "talk", "messages": [{"role": "user", "content": "ab"}], "seed": 0}
    with openai_client(url) as client, httpx.Client(base_url=url, trust_env=False) as web:
        assert [model.id for model in client.models.list()] == ["talk", "vectors"]
        (embedding,) = client.embeddings.create(model="vectors", input="ab").data
        np.testing.assert_allclose([embedding.embedding], embedders.expected_vectors(["ab"]), 1e-3)
        whole = client.chat.completions.create(**asked, max_tokens=20)
        chunks = client.chat.completions.create(**asked, max_tokens=20, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert text == whole.choices[0].message.content
        with pytest.raises(openai.NotFoundError) as caught:
            client.get("/nothing", cast_to=object)
        assert caught.value.type == "invalid_request_error"

        long = asked | {"n": 64, "stream": True, "extra_body": {"ignore_eos": True}}
        with client.chat.completions.create(**long) as stream:
            next(stream)
        # Either replica may answer for the metrics. A stream that ran to its end would be a 200.
        wait_until(lambda: metric(web, "calrt_requests_total", "talk", "499"))
        wait_until(lambda: not any(metric(web, "calrt_running_requests", "talk") for _ in range(8)))


def check_only_loopback_is_used():
    exposed = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                address = ipaddress.ip_address(connection.laddr.ip)
                address = getattr(address, "ipv4_mapped", None) or address
                if not address.is_loopback:
                    exposed.append((process.cmdline()[:3], connection))
    assert not exposed, exposed


async def exercise(handle, port):
    check_only_loopback_is_used()
    await asyncio.gather(*(check_by_handle(handle) for _ in range(20)))
    check_by_http(port)
    check_text(port)
    with pytest.raises(calrt.InputError, match="'x'"):
        await handle.infer.remote({"x": np.zeros((1, 4), np.float32)})
    with pytest.raises(calrt.InputError, match="'linear'"):
        await handle.infer.remote({}, model="missing")

    victim, survivor = replica_pids()
    (process,) = [p for p in psutil.Process().children(recursive=True) if p.pid == victim]
    process.kill()
    deadline = time.monotonic() + 240
    while len(pids := await asyncio.to_thread(replica_pids)) < 2 or victim in pids:
        assert time.monotonic() < deadline, "the replica was not replaced"
        # A request that was sent to the dead replica may fail. None may be wrong.
        with contextlib.suppress(RayActorError):
            await check_by_handle(handle)
        await asyncio.sleep(0.1)
    assert survivor in pids
    await asyncio.gather(*(check_by_handle(handle) for _ in range(20)))
    check_by_http(port)
    await check_both_replicas_reload(handle, "linear.onnx")


async def check_both_replicas_reload(handle, path):
    model = models.linear()
    (weights,) = model.graph.initializer
    weights.CopyFrom(onnx.numpy_helper.from_array(-models.WEIGHTS, weights.name))
    onnx.save(model, path)
    x = np.eye(3, dtype=np.float32)
    deadline = time.monotonic() + 240
    while True:  # So many requests at once go to both replicas.
        answers = await asyncio.gather(*(handle.infer.remote({"x": x}) for _ in range(40)))
        assert all(np.array_equal(abs(each["y"]), abs(models.WEIGHTS)) for each in answers)
        if all(np.array_equal(each["y"], -models.WEIGHTS) for each in answers):
            return
        assert time.monotonic() < deadline, "the new file is not served"


async def check_health_follows_the_device(path):
    replica = _Replica([path], {"threads": 1}, {"device": "usb_sim"}, max_body_bytes=1000)
    async with replica._runtime as runtime:
        await replica.check_health()
        runtime.device("usb_sim").simulator.unplug()
        with pytest.raises(calrt.DeviceLostError):
            await replica.check_health()


def main(folder):
    if not Path("~/ray_bootstrap_config.yaml").expanduser().exists():
        sys.exit("run this through test_ray.py, which keeps Ray off the network")
    onnx.save(models.linear(), folder / "linear.onnx")
    for file in ("a.onnx", "b.onnx"):
        decoders.write_folder(folder / "chat", file=file)
    embedders.write_encoder_folder(folder / "vectors")
    asyncio.run(check_health_follows_the_device(folder / "linear.onnx"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ray.init(
        "local",
        num_cpus=2,
        include_dashboard=False,
        object_store_memory=100 << 20,
        runtime_env={"worker_process_setup_hook": keep_worker_on_loopback},
        log_to_driver=False,
    )
    try:
        check_only_loopback_is_used()
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        os.chdir(folder)
        application = create_deployment(
            "linear.onnx",
            "talk=chat",
            "vectors",
            model_options={"talk": {"file": "b.onnx"}},
            reload=True,
            num_replicas=2,
            health_check_period_s=1,
        )
        asyncio.run(exercise(serve.run(application, route_prefix="/ml"), port))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
