"""Libraries that were written for ONNX Runtime, with only their import of it redirected.

Each runs in two processes that take turns, one for each engine. Their answers must agree. The times
are those of the library's whole calls, with its own work on images and text.
"""

import argparse
import gzip
import importlib.util
import io
import math
import multiprocessing
import os
import random
import statistics
import sys
import sysconfig
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

Work = Callable[[], list[Any]]
"""Gives an answer for each input: nested lists of text, integers and floats."""

TOLERANCE = 2e-3  # ONNX Runtime's own rounding moves Magika's scores by some 1e-4
TEXT = (
    "The ferry leaves at dawn. Invoice 2048 is due on 17 March, for $1,395.50 in all. Keep out of "
    "reach of children! Platform 9: the 14:05 to Zurich is late. A quiet river runs past the mill."
)


def phrases(count: int, most_words: int) -> list[str]:
    rng = random.Random(0)
    return [" ".join(rng.choices(TEXT.split(), k=rng.randint(1, most_words))) for _ in range(count)]


def pages() -> list[Any]:
    """Printed text at several sizes, then tilted, upside down, blurred and absent."""
    import numpy as np
    from PIL import Image, ImageDraw, ImageFilter, ImageFont

    images = []
    for width, height, size in (640, 480, 28), (900, 300, 40), (420, 760, 20):
        image = Image.new("RGB", (width, height), "ivory")
        text = "\n".join(phrases(height // (3 * size), 5))
        font = ImageFont.load_default(size)
        ImageDraw.Draw(image).text((20, 20), text, "navy", font, spacing=size)
        images.append(image)
    images += [
        images[0].rotate(7, Image.Resampling.BICUBIC, fillcolor="ivory"),
        images[1].rotate(180),
        images[2].filter(ImageFilter.GaussianBlur(1)),
        Image.new("RGB", (300, 300), "white"),
    ]
    return [np.asarray(image) for image in images]


def rapidocr_onnxruntime() -> Work:
    from rapidocr_onnxruntime import RapidOCR

    reader, images = RapidOCR(), pages()
    return lambda: [
        [[box, text, float(score)] for box, text, score in reader(image)[0] or ()]
        for image in images
    ]


def rapidocr() -> Work:
    from rapidocr import RapidOCR

    reader, images = RapidOCR(params={"Global.log_level": "critical"}), pages()

    def read(image: Any) -> list[Any]:
        found = reader(image)
        return [found.boxes.tolist(), found.txts, found.scores] if found.txts else []

    return lambda: [read(image) for image in images]


def magika() -> Work:
    from magika import Magika

    rng, archive = random.Random(0), io.BytesIO()
    lines = [
        '{{"id": {}, "text": "{}"}}',
        '{},"{}",true',
        '<li id="{}"><p>{}</p></li>',
        "## Part {}\n\n- **{}**\n",
        "INSERT INTO notes VALUES ({}, '{}');",
        'int f{}(void) {{ return puts("{}"); }}',
    ]
    files = [
        "\n".join(line.format(*row) for row in enumerate(phrases(count, 8))).encode()
        for line in lines
        for count in (3, 20, 200)
    ]
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    files += [path.read_bytes() for path in modules[:30]]
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr(zipfile.ZipInfo("text.txt"), TEXT)
    files += [archive.getvalue(), gzip.compress(files[0], mtime=0), rng.randbytes(5000), b""]
    files += [file[: rng.randint(10, 400)] for file in files[::4]]
    identify = Magika().identify_bytes
    return lambda: [[str(x.dl.label), str(x.output.label), x.score] for x in map(identify, files)]


def fastembed() -> Work:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    embed = TextEmbedding(name).embed
    texts = [*phrases(60, 40), "", "渡し船は夜明けに出る", "naïve café 🙂", TEXT * 20]
    return lambda: [vector.tolist() for size in (1, 16) for vector in embed(texts, batch_size=size)]


LIBRARIES = {each.__name__: each for each in (rapidocr_onnxruntime, rapidocr, magika, fastembed)}


def redirect() -> None:
    import calrt_async.ort

    sys.modules["onnxruntime"] = calrt_async.ort


@cache
def prepared(library: str) -> Work:
    return LIBRARIES[library]()


def timed(library: str) -> tuple[float, list[Any]]:
    """The first call in a process also imports the library and loads its models."""
    start = time.perf_counter()
    answers = prepared(library)()
    return time.perf_counter() - start, answers


def difference(ours: Any, theirs: Any) -> float:
    """The largest between two floats. Any other is infinite."""
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        if len(ours) != len(theirs):
            return math.inf
        return max(map(difference, ours, theirs), default=0.0)
    if isinstance(ours, float) and isinstance(theirs, float) and math.isfinite(ours - theirs):
        return abs(ours - theirs)
    return 0.0 if ours == theirs else math.inf


def compare(library: str, rounds: int) -> bool:
    process = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with process(redirect) as ours, process() as theirs:
        turns = [
            [engine.submit(timed, library).result() for engine in (ours, theirs)]
            for _ in range(1 + rounds)
        ]
    (our_start, our_answers), (their_start, their_answers) = turns[0]
    errors = list(map(difference, our_answers, their_answers))
    same = sum(error <= TOLERANCE for error in errors)
    ratio = statistics.median(our[0] / their[0] for our, their in turns[1:])
    print(
        f"{library}: {same} of {len(their_answers)} answers agree, within {max(errors):.1g}; "
        f"{ratio:.2f} of ONNX Runtime's time, and {our_start / their_start:.2f} for the first "
        f"pass with imports and loads ({our_start:.1f} s)",
        flush=True,
    )
    return same == len(their_answers) and any(their_answers)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.libraries", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(LIBRARIES)}; all by default")
    parser.add_argument("--rounds", type=int, default=3, help="timed passes over the inputs")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - LIBRARIES.keys():
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"

    passed = True
    for library in arguments.names or LIBRARIES:
        if importlib.util.find_spec(library) is None:
            print(f"{library}: NOT CHECKED, as it is not installed; `pip install {library}`")
            passed &= not arguments.names
        else:
            passed &= compare(library, max(arguments.rounds, 1))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
