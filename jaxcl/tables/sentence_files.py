"""Find a sentence model's files, in a folder or a repository, and read its settings."""

import json
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

from jaxcl._core.containers import container

FILES = "tokenizer.json", "onnx/model.onnx"
MOST_TOKENS = 256
# A large network keeps its weights in other files. It names each in an entry with this key, and
# protobuf puts the name's length before the name.
WEIGHTS_NAME = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")


@container
class TextSettings:
    """How a sentence model reads a text, as its files from sentence-transformers say.

    Attributes:
        pooling: The ways in which the tokens' vectors become one, such as `"mean"` or `"cls"`.
        most_tokens: The rest of a text is not read.
        prompt: What is put before each text.
        pools_prompt: Whether the prompt's tokens are pooled too.
        lower_case: Whether texts are put in lower case first.
    """

    pooling: tuple[str, ...] = ("mean",)
    most_tokens: int = MOST_TOKENS
    prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False


class SentenceFiles:
    """The files of a folder, or those of one commit of a repository, which are fetched once.

    Attributes:
        revision: The repository's commit: the one asked for, the one in the cache, or the newest.
            None for a folder.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._folder, self.revision = name, Path(name).expanduser(), None
        if self._folder.is_dir():
            return
        if name.startswith((".", "~")) or self._folder.is_absolute():
            raise ValueError("there is no such folder")
        self.revision = revision or "main"
        self.revision = self.path(FILES[0]).parent.name  # The cache has a folder for each commit.

    def path(self, file: str) -> Path:
        """Return where a file is on this disk."""
        if found := self._find(file):
            return found
        raise ValueError(f"it lacks {file}")

    def weights(self, network: bytes) -> list[Path]:
        """Return the files in which a network keeps its weights. It expects them beside itself."""
        names = {network[x.end() : x.end() + ord(x[1])] for x in WEIGHTS_NAME.finditer(network)}
        return [self.path(f"onnx/{name.decode()}") for name in sorted(names)]

    def settings(self) -> TextSettings:
        """Read the settings. Any that the files do not give have their defaults."""
        pooling = self._json("1_Pooling/config.json")
        tokens = self._json("sentence_bert_config.json")
        general = self._json("config_sentence_transformers.json")
        flags = [name.split("_")[2] for name, on in pooling.items() if on and "_mode_" in name]
        modes = pooling.get("pooling_mode") or flags or "mean"
        return TextSettings(
            (modes,) if isinstance(modes, str) else tuple(modes),
            tokens.get("max_seq_length") or MOST_TOKENS,
            (general.get("prompts") or {}).get(general.get("default_prompt_name"), ""),
            pooling.get("include_prompt", True),
            tokens.get("do_lower_case", False),
        )

    def _json(self, file: str) -> dict[str, Any]:
        return json.loads(path.read_bytes()) if (path := self._find(file)) else {}

    def _find(self, file: str) -> Path | None:
        import huggingface_hub as hub

        if self.revision is None:
            return self._folder / file if (self._folder / file).is_file() else None
        # The cache also knows which files a commit lacks, so only the first use needs the network.
        found = hub.try_to_load_from_cache(self._name, file, revision=self.revision)
        try:
            found = found or hub.hf_hub_download(self._name, file, revision=self.revision)
        except hub.errors.EntryNotFoundError as error:
            answer = getattr(error.__cause__ or error, "response", None)
            if answer is None or answer.status_code != HTTPStatus.NOT_FOUND:
                raise  # The network is down, and the file may well exist.
        return Path(found) if isinstance(found, str) else None
