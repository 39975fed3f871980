"""A text model's folder, on disk or on the hub: which model it holds, and what its configs say."""

import json
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NoReturn

from calrt_async.errors import InputError, ModelError
from calrt_async.formats.hub import Repository, is_hub_address
from calrt_async.formats.locations import folder_name, names_file

_CONFIGS = ("genai_config", "generation_config", "config", "tokenizer_config", "special_tokens_map")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_NO_LIMIT = 1 << 31  # A tokenizer without a limit is saved with a huge one.
_DEPTH = 3
_MOST_LISTED = 12


class Files:
    """What a source holds. From the hub, a file is fetched when it is asked for.

    Each file is looked for beside the model, and then in the folders above it, up to the source.
    """

    def __init__(self, source: str | os.PathLike[str], file: str | os.PathLike[str] | None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"a text model is a folder or hf://OWNER/REPO, not {source!r:.80}")
        self.label = repr(os.fspath(source))
        self.fetch: Callable[[str], Path]
        self.has: Callable[[str], bool]
        names: Iterable[str]
        if folder_name(source) is None:
            _refuse_as_folder(source)
        if is_hub_address(source):
            repository = Repository(str(source))
            self.name, names = repository.name, repository.files()
            self.fetch, self.has = repository.fetch, names.__contains__
        else:
            root = Path(source).absolute()
            self.name, names = root.resolve().name, files_under(root)
            self.fetch, self.has = root.joinpath, lambda name: os.path.isfile(root / name)
        self.file = self._only_model([*names]) if file is None else self._named_model(file, names)
        """The model's path within the folder."""
        self._configs: dict[str, dict[str, Any]] = {}

    def nearest(self, name: str) -> str | None:
        """A file's path within the source, if it has one of that name."""
        places = (str(folder / name) for folder in PurePosixPath(self.file).parents)
        return next(filter(self.has, places), None)

    def config(self, stem: str) -> dict[str, Any]:
        """What the nearest JSON file of that name holds. Without one, nothing."""
        if stem not in self._configs:
            place = self.nearest(f"{stem}.json")
            self._configs[stem] = {} if place is None else read_config(self.fetch(place))
        return self._configs[stem]

    def setting(self, stem: str, *keys: str) -> Any:
        return _look_up(self.config(stem), *keys)

    def length(self, stem: str, *keys: str) -> int | None:
        """A setting that limits the number of tokens, if it does."""
        length = self.setting(stem, *keys)
        is_number = type(length) is int or (type(length) is float and not math.isnan(length))
        if length is not None and not is_number:
            raise ModelError(f"{self.label}: {keys[-1]} must be a number, not {length!r:.80}")
        return int(length) if length is not None and 1 <= length < _NO_LIMIT else None

    def positions(self) -> int | None:
        """How many the model has, by its `config.json`."""
        places = [(*part, key) for part in ((), ("text_config",)) for key in _CONTEXT_KEYS]
        return next(filter(None, (self.length("config", *keys) for keys in places)), None)

    def fetch_tokenizer(self) -> Path:
        place = self.nearest("tokenizer.json")
        if place is None:
            raise ModelError(f"{self.label} has no tokenizer: it lacks a tokenizer.json")
        return self.fetch(place)

    def _named_model(self, file: object, names: Iterable[str]) -> str:
        path = PureWindowsPath(file) if isinstance(file, str | os.PathLike) else None
        if path is None or path.anchor or ".." in path.parts:
            raise InputError(f"file must be a path inside the folder, not {file!r:.200}")
        if not self.has(path.as_posix()):
            held = _listed(_models_among(names)) or "none"
            raise ModelError(f"{self.label} has no file {path.as_posix()!r}; its models: {held}")
        return path.as_posix()

    def _only_model(self, names: Collection[str]) -> str:
        if self.has("genai_config.json"):
            config = read_config(self.fetch("genai_config.json"))
            named = _look_up(config, "model", "decoder", "filename")
            if isinstance(named, str) and named in names:
                return named
        models = _models_among(names)
        if not models:
            raise ModelError(f"{self.label} holds no .onnx file")
        if len(models) > 1:
            listed = _listed(models)
            raise InputError(f"{self.label} holds several models; choose a file among: {listed}")
        return models[0]


class Folder(Files):
    """A generator's. Making one fetches all that is needed from the hub, and no more."""

    def __init__(self, source: str | os.PathLike[str], file: str | os.PathLike[str] | None) -> None:
        super().__init__(source, file)
        self.tokenizer = self.fetch_tokenizer()
        for stem in _CONFIGS:  # A damaged one should not cost the model's download.
            self.config(stem)
        self.context_length = (
            self.length("genai_config", "model", "context_length")
            or self.positions()
            or self.length("tokenizer_config", "model_max_length")
        )
        self.end_tokens = self._read_end_tokens()
        self.chat_template = self._read_chat_template()
        self.model = self.fetch(self.file)
        self.root = self.model.parents[self.file.count("/")]
        """Where the source is on this machine."""

    @property
    def special_tokens(self) -> dict[str, str]:
        """Such as `bos_token`, each with its text."""
        tokens = {}
        for config in ("special_tokens_map", "tokenizer_config"):
            for key, value in self.config(config).items():
                text = value.get("content") if isinstance(value, dict) else value
                if key.endswith("_token") and isinstance(text, str):
                    tokens[key] = text
        return tokens

    @property
    def tensor_names(self) -> dict[str, str]:
        """What a GenAI config calls the graph's inputs and outputs, by their roles."""
        sides = [self.setting("genai_config", "model", "decoder", x) for x in ("inputs", "outputs")]
        pairs = [pair for side in sides if isinstance(side, dict) for pair in side.items()]
        return {role: name for role, name in pairs if isinstance(name, str)}

    def _read_end_tokens(self) -> set[int]:
        """Of all the configs, since a chat model often names the end of a turn in only one."""
        found = [
            self.setting("genai_config", "model", "eos_token_id"),
            self.setting("generation_config", "eos_token_id"),
            self.setting("config", "eos_token_id"),
            self.setting("config", "text_config", "eos_token_id"),
        ]
        ids = [x for each in found for x in (each if isinstance(each, list) else [each])]
        if wrong := [x for x in ids if x is not None and type(x) is not int]:
            raise ModelError(
                f"{self.label}: an eos_token_id must be an integer, not {wrong[0]!r:.80}"
            )
        return {x for x in ids if x is not None}

    def _read_chat_template(self) -> str | None:
        if place := self.nearest("chat_template.jinja"):
            return _read_text(self.fetch(place))
        template = self.setting("tokenizer_config", "chat_template")
        if isinstance(template, list):
            defaults = (each for each in template if _look_up(each, "name") == "default")
            template = _look_up(next(defaults, None), "template")
        return template if isinstance(template, str) else None


def _models_among(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if name.lower().endswith(".onnx"))


def _listed(models: list[str]) -> str:
    return ", ".join(models[:_MOST_LISTED]) + ", ..." * (len(models) > _MOST_LISTED)


def _refuse_as_folder(source: str | os.PathLike[str]) -> NoReturn:
    if names_file(source):
        raise InputError(f"{os.fspath(source)!r} is a file; give its folder, and name it as `file`")
    raise ModelError(f"there is no folder {os.fspath(source)!r}")


def files_under(root: Path) -> Iterator[str]:
    for folder, subfolders, files in os.walk(root, followlinks=True):
        relative = Path(folder).relative_to(root)
        is_deepest = len(relative.parts) == _DEPTH
        subfolders[:] = [name for name in subfolders if not is_deepest and name[0] != "."]
        yield from ((relative / name).as_posix() for name in files if name[0] != ".")


def _look_up(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {str(path)!r}: {error}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {str(path)!r} as JSON: {error}") from error


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict):
        raise ModelError(f"{str(path)!r} does not hold a JSON object")
    return config
