"""From the vectors of a text's tokens to one vector, as sentence-transformers defines it.

Products go through `einsum`, which starts no threads beside the runtime's own.
"""

from collections.abc import Callable, Sequence

import attrs
import numpy as np

Layer = Callable[[np.ndarray], np.ndarray]


def _weighted_mean(rows: np.ndarray, first: int) -> np.ndarray:
    weights = np.arange(first + 1, first + 1 + len(rows), dtype=np.float32)
    return np.einsum("t,td->d", weights, rows) / weights.sum()


# Each takes the tokens' vectors, and the position of the first of them.
MODES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "cls": lambda rows, first: rows[0],
    "max": lambda rows, first: rows.max(axis=0),
    "mean": lambda rows, first: rows.mean(axis=0),
    "mean_sqrt_len_tokens": lambda rows, first: rows.sum(axis=0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, first: rows[-1],
}


def modes_in(value: object) -> tuple[str, ...] | None:
    """Of a name or a list of names. None if it is anything else."""
    names = value if isinstance(value, list | tuple) else [value]
    modes = tuple(name.strip().lower() if isinstance(name, str) else "" for name in names)
    return modes if 0 < len(modes) <= len(MODES) and MODES.keys() >= {*modes} else None


def unit_length(x: np.ndarray) -> np.ndarray:
    return x / max(np.sqrt(np.square(x, dtype=np.float64).sum()).item(), 1e-12)


@attrs.frozen(eq=False)
class Dense:
    weight: np.ndarray
    bias: np.ndarray
    activation: Layer

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.activation(np.einsum("oi,i->o", self.weight, x) + self.bias)


@attrs.frozen
class Pooling:
    modes: Sequence[str] = ()
    """Their results are joined. There are none if the graph pools by itself."""
    layers: Sequence[Layer] = ()
    includes_prompt: bool = True

    def dimensions(self, width: int) -> int:
        return len(self.apply(np.zeros((1, width) if self.modes else width), 0))

    def apply(self, output: np.ndarray, prompt_length: int) -> np.ndarray:
        x = output.astype(np.float32, copy=False)
        with np.errstate(all="ignore"):  # What is not finite stays so, as in a model.
            if self.modes:
                first = 0 if self.includes_prompt else min(prompt_length, len(x) - 1)
                x = np.concatenate([MODES[mode](x[first:], first) for mode in self.modes])
            for layer in self.layers:
                x = layer(x)
        return x
