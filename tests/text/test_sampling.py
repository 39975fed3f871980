"""Draws, against probabilities that a full sort gives."""

import numpy as np
import pytest

from calrt_async import ModelError
from calrt_async.text.sampling import Penalties, Sampler

DRAWS = 2000


def probabilities(logits, temperature, top_k, top_p):
    order = np.argsort(-logits, kind="stable")[:top_k]
    shares = np.exp((logits[order].astype(float) - logits.max()) / temperature)
    shares /= shares.sum()
    shares[np.cumsum(shares) - shares >= top_p] = 0
    result = np.zeros(len(logits))
    result[order] = shares / shares.sum()
    return result


@pytest.mark.parametrize(
    ("size", "temperature", "top_k", "top_p"),
    [
        (7, 1, None, 1),
        (7, 2, 100, 0.8),
        (700, 0.7, 5, 1),
        (2500, 1, None, 1),
        (2500, 1.5, None, 0.5),
        (2500, 3, None, 0.02),
        (2500, 1.3, 40, 0.9),
        (2500, 4, 600, 1),
    ],
)
def test_draws_follow_the_distribution(size, temperature, top_k, top_p):
    logits = np.random.default_rng(size).normal(0, 3, size).astype(np.float32)
    logits[[1, -1]] = -np.inf, logits.max() - 0.5
    sampler = Sampler(temperature, top_k, top_p, seed=0)
    counts = np.bincount([sampler.choose(logits) for _ in range(DRAWS)], minlength=size)
    expected = probabilities(logits, temperature, top_k, top_p)
    assert not counts[expected == 0].any()
    assert counts[expected > 10 / DRAWS].all()
    order = np.argsort(-expected)
    # Kolmogorov's distance, which chance alone passes once in a thousand times.
    assert abs(np.cumsum((counts / DRAWS - expected)[order])).max() < 1.95 / DRAWS**0.5


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1), (None, 0.9), (400, 0.95)])
def test_rounding_in_the_logits_seldom_changes_a_seeded_draw(top_k, top_p):
    """A search in the running sum would differ in most of these."""
    random = np.random.default_rng(0)
    logits = random.normal(0, 0.5, 50_000).astype(np.float32)
    rounded = logits + np.linspace(0, 1e-3, len(logits), dtype=np.float32)
    draws = [
        [Sampler(1, top_k, top_p, seed).choose(each) for each in (logits, rounded)]
        for seed in range(100)
    ]
    assert len({a for a, _ in draws}) > 50
    assert sum(a != b for a, b in draws) <= 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings", [(0, None, 1), (1e-300, None, 1), (1e-5, None, 1), (9, 1, 1), (9, None, 1e-300)]
)
def test_extreme_settings_take_the_likeliest(settings):
    logits = np.float32([1, -3e38, 2.5, 2, -np.inf])
    assert {Sampler(*settings, seed).choose(logits) for seed in range(20)} == {2}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_logit_that_is_no_number_is_the_models_fault(bad):
    with pytest.raises(ModelError, match="logit"):
        Sampler(0, None, 1, None).choose(np.float32([1, bad, 2]))


def test_penalties_follow_presence_and_frequency():
    penalties, logits = Penalties(presence=0.5, frequency=0.25), np.ones(4, np.float16)
    for token in (1, 3, 3):
        penalties.note(token)
    assert penalties.apply(logits).tolist() == [1, 0.25, 1, 0]
    assert logits.tolist() == [1, 1, 1, 1]
