"""Starting `calrt serve` as a process of its own, and talking to a server."""

import contextlib
import re
import subprocess
import sys
import time

import openai
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

HOST = "127.0.0.1"


@contextlib.contextmanager
def calrt_serve(*args):
    command = [sys.executable, "-c", "from calrt_async.cli import main; main()", "serve"]
    with subprocess.Popen(
        [*command, *map(str, args), "--port", "0"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            printed = ""
            while not (match := re.search(rf"http://{HOST}:(\d+)", printed)):
                line = process.stdout.readline()
                assert line, f"the server ended early:\n{printed}"
                printed += line
            process.port = int(match[1])
            process.printed = printed
            yield process
        finally:
            process.kill()


def openai_client(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=direct)


def triton_input(array, name="x", binary=True):
    tensor = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return tensor.set_data_from_numpy(array, binary_data=binary)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def metric(web, name, *labels):
    families = text_string_to_metric_families(web.get("/metrics").text)
    samples = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    return samples.get((name, *labels), 0)
