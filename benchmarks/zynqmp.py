"""zynqmp against xg on real models: error, share of MACs on the FPGA, and measured time."""

import argparse
import statistics
import sys
import time

import numpy as np

import calrt_async as calrt
from benchmarks import corpus

MODELS = ("resnet50", "resnet50_int8", "ocr_cls", "ocr_det", "minilm", "minilm_int8")
CLASSIFIERS = ("resnet50", "resnet50_int8")
MIN_SAME_TOP_CLASS = 6
MAX_RELATIVE_ERROR = 0.15
MAX_TIME_RATIO = 3.0


def first_output(model: calrt.Model, feed: corpus.Feed) -> np.ndarray:
    return next(iter(model.infer_sync(feed).values()))


def median_seconds(models: list[calrt.Model], feed: corpus.Feed, rounds: int) -> list[float]:
    """The models take turns, so that a busy moment slows both."""
    samples: list[list[float]] = [[] for _ in models]
    for _ in range(rounds):
        for model, times in zip(models, samples, strict=True):
            start = time.perf_counter()
            model.infer_sync(feed)
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def compare(runtime: calrt.Runtime, name: str, rounds: int) -> bool:
    """Print one model's figures, and say whether it meets its targets."""
    path, feed = corpus.load(name)
    host, fpga = (runtime.load_sync(path, device=device) for device in ("xg", "zynqmp"))
    feeds = [feed]
    if name in CLASSIFIERS:
        feeds = [{"pixel_values": photo} for photo in corpus.photos().values()]
    expected, actual = (
        np.concatenate([first_output(model, one) for one in feeds]) for model in (host, fpga)
    )
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    host_time, fpga_time = median_seconds([host, fpga], feed, rounds)
    placement = fpga.placement.for_shapes({key: x.shape for key, x in feed.items()})
    on_host = [node for node in placement if node.device == "host"]
    share = placement.device_share

    print(name)
    print(f"  relative error      {error:.3g}")
    print(f"  MACs on the FPGA    {'unknown' if share is None else f'{share:.1%}'}")
    print(f"  nodes on the host   {len(on_host)} of {len(placement)}")
    print(f"  crossings           {placement.crossings}")
    print(f"  modelled FPGA time  {fpga.infer_sync(feed).timing.modelled * 1e3:.1f} ms (ZU5)")
    print(
        f"  measured time       {fpga_time * 1e3:.1f} ms, "
        f"{fpga_time / host_time:.2f} times xg's {host_time * 1e3:.1f} ms"
    )
    if name not in CLASSIFIERS:
        return bool(np.isfinite(error))
    same = int(np.sum(actual.argmax(axis=1) == expected.argmax(axis=1)))
    print(f"  same top class      {same} of {len(feeds)} photos")
    targets = {
        "every convolution on the FPGA": all(node.op_type != "Conv" for node in on_host),
        f"the same top class on {MIN_SAME_TOP_CLASS}": same >= MIN_SAME_TOP_CLASS,
        f"relative error under {MAX_RELATIVE_ERROR}": error < MAX_RELATIVE_ERROR,
    }
    if name == "resnet50":  # in int8 the simulator has the same work, and xg far less
        fast = fpga_time <= MAX_TIME_RATIO * host_time
        targets[f"within {MAX_TIME_RATIO:g} times xg's time"] = fast
    for target, met in targets.items():
        print(f"  {'met' if met else 'MISSED'}: {target}")
    return all(targets.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with calrt.Runtime(threads=arguments.threads) as runtime:
        results = [compare(runtime, name, arguments.rounds) for name in arguments.names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
