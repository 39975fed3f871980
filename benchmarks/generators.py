"""The engines that generate text, each as a call that gives the moment of every token.

They import their libraries late, so that a process which measures one holds no other.
"""

import asyncio
import json
import time
from collections.abc import Callable
from pathlib import Path

Generate = Callable[[list[list[int]], int], list[list[float]]]
"""From prompts of one length and a count of new tokens to each stream's `perf_counter` times."""


def with_calrt(folder: Path, threads: int, file: str | None = None) -> Generate:
    import calrt_async as calrt

    generator = calrt.Runtime(threads=threads).load_generator_sync(folder, file=file)

    async def read(prompt: list[int], count: int) -> list[float]:
        pieces = generator.stream(prompt, max_tokens=count, ignore_eos=True)
        return [time.perf_counter() async for _ in pieces]

    async def read_all(prompts: list[list[int]], count: int) -> list[list[float]]:
        return await asyncio.gather(*[read(prompt, count) for prompt in prompts])

    return lambda prompts, count: asyncio.run(read_all(prompts, count))


def with_genai(folder: Path, threads: int) -> Generate:
    import numpy as np
    import onnxruntime_genai as genai

    config, options = genai.Config(str(folder)), {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    model = genai.Model(config)
    tokenizer = genai.Tokenizer(model)  # A generator of ours always has one.

    def generate(prompts: list[list[int]], count: int) -> list[list[float]]:
        settings, total = genai.GeneratorParams(model), len(prompts[0]) + count
        settings.set_search_options(batch_size=len(prompts), min_length=total, max_length=total + 1)
        generator, times = genai.Generator(model, settings), []
        spellers = [tokenizer.create_stream() for _ in prompts]
        generator.append_tokens(np.array(prompts, np.int32))
        for _ in range(count):
            generator.generate_next_token()
            for speller, token in zip(spellers, generator.get_next_tokens(), strict=True):
                speller.decode(token)
            times.append(time.perf_counter())
        return [times] * len(prompts)

    return generate


def with_llama_cpp(gguf: Path, threads: int) -> Generate:
    """It only runs the model: it is fed the prompt again, and neither samples nor spells."""
    import logging

    import llama_cpp as llama

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(gguf), llama.llama_model_default_params())

    def generate(prompts: list[list[int]], count: int) -> list[list[float]]:
        settings, length = llama.llama_context_default_params(), len(prompts[0])
        settings.n_ctx, settings.n_seq_max = 4096, len(prompts)
        settings.n_threads = settings.n_threads_batch = threads
        context = llama.llama_init_from_model(model, settings)
        batch, times = llama.llama_batch_init(length * len(prompts), 0, 1), []
        for end in range(length, length + count):
            batch.n_tokens = 0
            for stream, prompt in enumerate(prompts):
                for position in range(end - 1 if times else 0, end):
                    at, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                    batch.token[at], batch.pos[at] = prompt[position % length], position
                    batch.n_seq_id[at], batch.seq_id[at][0] = 1, stream
                    batch.logits[at] = position == end - 1
            if llama.llama_decode(context, batch):
                raise RuntimeError("llama.cpp failed to decode")
            llama.llama_synchronize(context)
            times.append(time.perf_counter())
        llama.llama_batch_free(batch)
        llama.llama_free(context)
        return [times] * len(prompts)

    return generate
