"""Text as embeddings, from a pretrained sentence model. It needs the `text` extra."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxcl._core.codes import rows_by_code

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"  # sentence-transformers/all-MiniLM-L6-v2, as ONNX
FILES = "tokenizer.json", "onnx/model.onnx"
MOST_TOKENS, MOST_CHARACTERS = 256, 10_000  # The rest of a text is not read.
TOKENS_AT_ONCE = 1024
TEXTS_WITHOUT_A_BAR = 512


def _paths(name: str) -> list[Path]:
    import huggingface_hub

    if (folder := Path(name).expanduser()).is_dir():
        paths = [folder / file for file in FILES]
        if lacking := [str(path) for path in paths if not path.is_file()]:
            raise ValueError(f"the text model's folder lacks {' and '.join(lacking)}")
        return paths
    if name.startswith((".", "~")) or folder.is_absolute():
        raise ValueError("there is no such folder")
    # What was fetched once is used for good, so that a model needs no network and does not change.
    kept = [huggingface_hub.try_to_load_from_cache(name, file) for file in FILES]
    return [
        Path(path if isinstance(path, str) else huggingface_hub.hf_hub_download(name, file))
        for path, file in zip(kept, FILES, strict=True)
    ]


class Encoder:
    """Mean-pooled embeddings of unit length."""

    def __init__(self, name: str) -> None:
        try:
            import huggingface_hub  # noqa: F401
            import onnxruntime
            import tokenizers
        except ImportError:
            raise ValueError(
                "text needs jaxcl's text extra: pip install '.[text]' in its clone"
            ) from None
        try:
            words, network = _paths(name)
            tokenizer = tokenizers.Tokenizer.from_file(str(words))
            tokenizer.padding, tokenizer.truncation = (
                None,
                tokenizers.Truncation(max_length=MOST_TOKENS),
            )
            self._tokenizer = tokenizer.compile()
            self._session = onnxruntime.InferenceSession(
                network, providers=["CPUExecutionProvider"]
            )
            self.width: int = self._pooled(np.array([self._tokenizer.encode("").ids])).shape[1]
        except Exception as error:  # Three libraries raise many kinds.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise ValueError(
                f"the text model {name!r} cannot be fetched or read ({cause}). Check its name and "
                f"the network, or give as text_model a folder that holds {' and '.join(FILES)}."
            ) from None
        digest = hashlib.sha256(words.read_bytes())
        with network.open("rb") as file:
            self.digest = hashlib.file_digest(file, lambda: digest).hexdigest()

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """(texts, `width`). Nothing is padded, so no text's embedding depends on the others."""
        from tqdm.auto import tqdm

        readable = (text[:MOST_CHARACTERS].encode(errors="replace").decode() for text in texts)
        tokens = [self._tokenizer.encode(text).ids for text in readable]
        result = np.zeros((len(texts), self.width), np.float32)
        hidden = len(texts) <= TEXTS_WITHOUT_A_BAR or None  # None shows it only on a terminal.
        with tqdm(total=len(texts), desc="Embedding", leave=False, disable=hidden) as bar:
            for length, rows in rows_by_code(np.array([*map(len, tokens)], int)):
                for some in np.array_split(rows, -(-len(rows) * length // TOKENS_AT_ONCE)):
                    result[some] = self._pooled(np.array([tokens[row] for row in some]))
                    bar.update(len(some))
        return result

    def _pooled(self, tokens: np.ndarray) -> np.ndarray:
        given = {
            "input_ids": tokens,
            "attention_mask": 0 * tokens + 1,
            "token_type_ids": 0 * tokens,
        }
        inputs = {x.name: given[x.name].astype(np.int64) for x in self._session.get_inputs()}
        sums = self._session.run(None, inputs)[0].sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


encoder = functools.lru_cache(2)(Encoder)
