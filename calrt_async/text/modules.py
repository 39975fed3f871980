"""What a folder's sentence-transformers configs say should follow the encoder."""

from collections.abc import Sequence
from operator import itemgetter
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import attrs
import ml_dtypes
import numpy as np
import safetensors

from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.text.encoder import POOLED
from calrt_async.text.folder import Files, read_config, read_json
from calrt_async.text.pooling import MODES, Dense, Layer, Pooling, modes_in, unit_length

_MOST_MODULES = 32
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
# The older form has a flag for each mode. They are joined in this order.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TANH = "torch.nn.modules.activation.Tanh"
_ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
}


@attrs.frozen
class _Module:
    kind: str
    folder: PurePosixPath


class Modules:
    """`modes` and `normalize` are a caller's, and go before what the folder says."""

    def __init__(self, files: Files, modes: object, normalize: object) -> None:
        self._files = files
        self._modes = None if modes is None else modes_in(modes)
        if modes is not None and self._modes is None:
            raise InputError(f"pooling must be among {', '.join(MODES)}, not {modes!r:.80}")
        if not isinstance(normalize, bool | None):
            raise InputError(f"normalize must be True or False, not {normalize!r:.80}")
        self._normalize = normalize
        self._modules = self._read_list()
        self._pooling = next((each for each in self._modules if each.kind == "Pooling"), None)
        self._config = self._config_of(self._pooling) if self._pooling else {}
        self._includes_prompt = self._flag(self._config, "include_prompt", True)

    def departs_from_export(self, has_prompt: bool) -> bool:
        """Whether a vector that the graph has pooled by itself would be the wrong one."""
        return (
            self._modes is not None
            or (has_prompt and not self._includes_prompt)
            or (self._normalize is False and self._normalizes())
        )

    def modes(self) -> Sequence[str]:
        return self._modes or self._read_modes()

    def after_export(self) -> Pooling:
        """For a graph that pools by itself, and so has the other modules in it too."""
        return Pooling(layers=self._last_layers())

    def after_tokens(self, width: int) -> Pooling:
        modes = self.modes()
        width *= len(modes)
        layers: list[Layer] = []
        follows_pooling = self._pooling is None
        for index, module in enumerate(self._modules):
            if module is self._pooling:
                follows_pooling = True
            elif module.kind == "Dense" and follows_pooling:
                layers.append(dense := self._read_dense(module, width))
                width = len(dense.bias)
            elif module.kind == "Normalize" and follows_pooling:
                self._check_names(module, self._config_of(module))
                layers += [unit_length] * (module is not self._modules[-1])
            elif module.kind != "Transformer" or index:
                raise UnsupportedError(
                    f"{self._files.label}: module {index} of modules.json is {module.kind!r:.80}; "
                    "an embedder runs a Transformer, a Pooling, and then Dense and Normalize"
                )
        return Pooling(modes, [*layers, *self._last_layers()], self._includes_prompt)

    def _normalizes(self) -> bool:
        return bool(self._modules) and self._modules[-1].kind == "Normalize"

    def _last_layers(self) -> list[Layer]:
        layers: list[Layer] = [unit_length] * (self._normalize is None and self._normalizes())
        if kept := self._files.length("config_sentence_transformers", "truncate_dim"):
            layers.append(itemgetter(slice(kept)))
        return layers + [unit_length] * (self._normalize is True)

    def _read_list(self) -> list[_Module]:
        files = self._files
        place = files.nearest("modules.json")
        if place is None:
            alone = files.nearest("1_Pooling/config.json")
            return [] if alone is None else [_Module("Pooling", PurePosixPath(alone).parent)]
        entries = read_json(files.fetch(place))
        if not isinstance(entries, list) or len(entries) > _MOST_MODULES:
            raise ModelError(f"{files.label}: {place} must list up to {_MOST_MODULES} modules")
        return [self._read_entry(entry, PurePosixPath(place).parent) for entry in entries]

    def _read_entry(self, entry: object, parent: PurePosixPath) -> _Module:
        match entry:
            case {"type": str(kind), "path": str(text)}:
                path = PureWindowsPath(text)
                if not path.anchor and ".." not in path.parts:
                    # The library has moved its classes. Another's of the same name may differ.
                    is_known = kind.startswith("sentence_transformers.")
                    kind = kind.rpartition(".")[2] if is_known else f"custom {kind}"
                    return _Module(kind, parent / path.as_posix())
        raise ModelError(
            f"{self._files.label}: each entry of modules.json needs a type, and a path inside "
            f"the folder, unlike {entry!r:.200}"
        )

    def _config_of(self, module: _Module) -> dict[str, Any]:
        place = str(module.folder / "config.json")
        return read_config(self._files.fetch(place)) if self._files.has(place) else {}

    def _flag(self, config: dict[str, Any], key: str, default: bool = False) -> bool:
        value = config.get(key, default)
        if not isinstance(value, bool):
            raise ModelError(f"{self._files.label}: {key} must be true or false, not {value!r:.80}")
        return value

    def _read_modes(self) -> Sequence[str]:
        label, config = self._files.label, self._config
        flagged = [mode for key, mode in _FLAGS.items() if self._flag(config, key)]
        if "pooling_mode" not in config and not flagged:
            place = self._pooling.folder if self._pooling else "1_Pooling"
            raise InputError(
                f"{label} does not say how to pool its tokens, in a {place}/config.json. See the "
                f"model's card, and give `pooling` ({', '.join(MODES)}) and `normalize`; "
                "to `calrt serve`, as in --model-set NAME.pooling=mean"
            )
        named = config.get("pooling_mode", flagged)
        if (modes := modes_in(named)) is None:
            raise ModelError(
                f"{label}: pooling_mode must be among {', '.join(MODES)}, not {named!r:.80}"
            )
        return modes

    def _check_names(self, module: _Module, config: dict[str, Any]) -> None:
        for key in ("module_input_name", "module_output_name"):
            if config.get(key) not in (None, POOLED):
                raise self._unsupported(module, f"its {key} is not {POOLED!r}")

    def _read_dense(self, module: _Module, width: int) -> Dense:
        config = self._config_of(module)
        if not config:
            raise ModelError(f"{self._files.label} lacks {str(module.folder / 'config.json')!r}")
        self._check_names(module, config)
        if self._flag(config, "use_residual"):
            raise self._unsupported(module, "it has a residual")
        name = str(config.get("activation_function", _TANH))
        activation = _ACTIVATIONS.get(name.rpartition(".")[2])
        if activation is None or not name.startswith("torch."):
            known = ", ".join(_ACTIVATIONS)
            raise self._unsupported(module, f"its activation {name!r:.80} is none of {known}")
        place = str(module.folder / "model.safetensors")
        if not self._files.has(place):
            raise self._unsupported(module, "it has no model.safetensors, and pickles are not read")
        path = self._files.fetch(place)
        try:
            # Not `load_file`, whose mapping would end the process if the file shrank meanwhile.
            saved = dict(safetensors.deserialize(path.read_bytes()))
            weight = _as_float32(saved["linear.weight"])
            has_bias = config.get("bias", True)
            bias = (
                _as_float32(saved["linear.bias"]) if has_bias else np.zeros(len(weight), np.float32)
            )
        except Exception as error:
            raise ModelError(f"{str(path)!r} holds no usable linear layer: {error!r}") from error
        if bias.ndim != 1 or not bias.size or weight.shape != (len(bias), width):
            raise ModelError(
                f"{str(path)!r} has weights of {list(weight.shape)} and a bias of "
                f"{list(bias.shape)}, which do not fit vectors of {width}"
            )
        return Dense(weight, bias, activation)

    def _unsupported(self, module: _Module, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._files.label}: cannot run the module in {str(module.folder)!r}: {reason}"
        )


def _as_float32(saved: dict[str, Any]) -> np.ndarray:
    values = np.frombuffer(saved["data"], _FLOATS[saved["dtype"]])
    return values.reshape(saved["shape"]).astype(np.float32)
