"""Choosing the next token from its logits, in a few passes over them and with no full sort.

A draw is a race: the highest weight over an exponential random number wins. Noise belongs to token
ids, so rounding in the logits changes the winner only in a near tie, which a running sum could not
promise. Blocks of ids race first and then the winner's members, so few numbers are drawn.
"""

import math

import numpy as np

from calrt_async.errors import ModelError

_BLOCK = 256
_LANES = 1024
_COLDEST = 1e-6
"""Below this temperature, only near ties could go another way than the likeliest."""


class Penalties:
    """Lowers the logits of the tokens that an answer has used: once, and again for each use."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence, self._frequency = presence, frequency
        self._amounts: dict[int, float] = {}

    def note(self, token: int) -> None:
        if self._presence or self._frequency:
            self._amounts[token] = self._amounts.get(token, self._presence) + self._frequency

    def apply(self, logits: np.ndarray) -> np.ndarray:
        if self._amounts:
            logits = logits.astype(np.float32)
            logits[[*self._amounts]] -= [*self._amounts.values()]
        return logits


class Sampler:
    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, seed: int | None
    ) -> None:
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = None if temperature < _COLDEST else np.random.default_rng(seed)

    def choose(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # which finds a NaN too
        if not math.isfinite(highest := logits[best]):
            raise ModelError(f"the model gave a logit of {highest}")
        if self._random is None:
            return best
        if self._top_k is not None and self._top_k < len(logits):
            ids = _highest(logits, self._top_k)
            return self._among(ids, self._weights(logits[ids], highest), len(logits))
        return self._among_all(self._weights(logits, highest))

    def _weights(self, logits: np.ndarray, highest: float) -> np.ndarray:
        with np.errstate(all="ignore"):  # A model may rule a token out with any huge number.
            weights = logits - highest
            if self._temperature != 1:
                weights *= max(1 / self._temperature, 1e-30)
            return np.exp(weights, out=weights)

    def _among(self, ids: np.ndarray, weights: np.ndarray, vocabulary: int) -> int:
        """Draw from a few tokens, of which the likeliest come first."""
        if self._top_p < 1:
            mass = weights.cumsum()
            count = mass.searchsorted(self._top_p * mass[-1]) + 1
            ids, weights = ids[:count], weights[:count]
        blocks = ids // _BLOCK
        block = self._race(np.bincount(blocks, weights, -(-vocabulary // _BLOCK)))
        members, inside = np.zeros(_BLOCK), blocks == block
        members[ids[inside] % _BLOCK] = weights[inside]
        return block * _BLOCK + self._race(members)

    def _among_all(self, weights: np.ndarray) -> int:
        """Draw until a token lies in the nucleus. One that does not rules out all below it."""
        starts = np.arange(0, len(weights), _BLOCK)
        sums = np.add.reduceat(weights, starts)
        nucleus = self._top_p * float(sums.sum())
        while True:
            start = self._race(sums) * _BLOCK
            token = start + self._race(weights[start : start + _BLOCK])
            # Its own weight may be enough to show that those above it do not fill the nucleus.
            if self._top_p == 1 or weights[token] == 1 or sums.sum() - weights[token] < nucleus:
                return token
            weights *= weights > weights[token]
            sums = np.add.reduceat(weights, starts)
            if sums.sum() < nucleus:
                return token

    def _race(self, weights: np.ndarray) -> int:
        assert self._random is not None
        return int((weights / (self._random.standard_exponential(len(weights)) + 1e-300)).argmax())


def _highest(logits: np.ndarray, count: int) -> np.ndarray:
    """The ids of the `count` highest logits, in falling order."""
    pool = logits
    if count <= _LANES // 2 and len(logits) >= 2 * _LANES:
        # Each lane's maximum is some token's logit, so the top `count` lanes give a floor.
        pool = logits[: len(logits) // _LANES * _LANES].reshape(-1, _LANES).max(axis=0)
    ids = (logits >= np.partition(pool, -count)[-count]).nonzero()[0]
    return ids[(-logits[ids]).argsort(kind="stable")[:count]]
