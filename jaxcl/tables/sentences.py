"""Embed free text with a pretrained sentence model, run by onnxruntime. Needs the `text` extra."""

import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxcl._core.codes import rows_by_code
from jaxcl._host.terminal import progress
from jaxcl.tables.schema import TextColumns

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"  # sentence-transformers/all-MiniLM-L6-v2, as ONNX
FILES = "tokenizer.json", "onnx/model.onnx"
MOST_TOKENS, MOST_CHARACTERS = 256, 10_000  # The rest of a text is not read.
TOKENS_AT_ONCE = 1024
TEXTS_WITHOUT_A_BAR = 512  # More than these get a progress bar.


def embed(
    texts: dict[int, list[str]], model: str | os.PathLike[str], known: TextColumns | None
) -> tuple[TextColumns, list[np.ndarray]]:
    """Embed some columns of text.

    Args:
        texts: Each column's texts, by its position. An empty text is embedded as zeros.
        model: The sentence model's name or folder.
        known: What the classifier has learned with, which must be the same sentence model.

    Returns:
        What the classifier should remember, and an array (texts, width) for each column.
    """
    embedder = encoder(str(model))
    found = TextColumns(tuple(texts), str(model), embedder.digest, embedder.width)
    if known:
        known.check_same(found)
    embeddings = [
        embedder(own) * np.array(own, object).astype(bool)[:, None] for own in texts.values()
    ]
    return known or found, embeddings


class SentenceEncoder:
    """A sentence model. A text's embedding is the mean over its tokens, scaled to length one.

    Attributes:
        width: The length of an embedding.
        digest: A hash of the model's files.
    """

    def __init__(self, name: str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it as it loads.
        try:
            import onnxruntime
            import tokenizers

            vocabulary, network = _fetch(name)
            tokenizer = tokenizers.Tokenizer.from_file(str(vocabulary))
            tokenizer.padding = None
            tokenizer.truncation = tokenizers.Truncation(max_length=MOST_TOKENS)
            self._tokenizer = tokenizer.compile()
            self._session = onnxruntime.InferenceSession(
                network, providers=["CPUExecutionProvider"]
            )
            self.width: int = self._pooled(np.array([self._tokenizer.encode("").ids])).shape[1]
        except ImportError:
            raise ValueError(
                "text needs jaxcl's text extra: pip install '.[text]' in its clone"
            ) from None
        except Exception as error:  # The three libraries raise errors of many kinds.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise ValueError(
                f"the text model {name!r} cannot be fetched or read ({cause}). Check its name and "
                f"the network, or give as text_model a folder that holds {' and '.join(FILES)}."
            ) from None
        digest = hashlib.sha256(vocabulary.read_bytes())
        with network.open("rb") as file:
            self.digest = hashlib.file_digest(file, lambda: digest).hexdigest()

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return the embeddings (texts, `width`).

        Only texts of one length run together. So nothing is padded, and no text's embedding
        depends on the other texts.
        """
        readable = (text[:MOST_CHARACTERS].encode(errors="replace").decode() for text in texts)
        tokens = [self._tokenizer.encode(text).ids for text in readable]
        embeddings = np.zeros((len(texts), self.width), np.float32)
        with progress(len(texts) > TEXTS_WITHOUT_A_BAR) as bars:
            bar = bars.add_task("Embedding", total=len(texts))
            for length, rows in rows_by_code(np.array([*map(len, tokens)], int)):
                for batch in np.array_split(rows, -(-len(rows) * length // TOKENS_AT_ONCE)):
                    embeddings[batch] = self._pooled(np.array([tokens[row] for row in batch]))
                    bars.advance(bar, len(batch))
        return embeddings

    def _pooled(self, tokens: np.ndarray) -> np.ndarray:
        ones = np.ones_like(tokens)
        offered = {"input_ids": tokens, "attention_mask": ones, "token_type_ids": 0 * ones}
        inputs = {x.name: offered[x.name].astype(np.int64) for x in self._session.get_inputs()}
        sums = self._session.run(None, inputs)[0].sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


encoder = functools.lru_cache(2)(SentenceEncoder)


def _fetch(name: str) -> list[Path]:
    """Return the paths of a model's `FILES`, in a folder or in Hugging Face's cache."""
    import huggingface_hub

    if (folder := Path(name).expanduser()).is_dir():
        paths = [folder / file for file in FILES]
        if lacking := [str(path) for path in paths if not path.is_file()]:
            raise ValueError(f"the text model's folder lacks {' and '.join(lacking)}")
        return paths
    if name.startswith((".", "~")) or folder.is_absolute():
        raise ValueError("there is no such folder")
    # A file that was fetched once is used for good. So it needs no network, and never changes.
    cached = [huggingface_hub.try_to_load_from_cache(name, file) for file in FILES]
    return [
        Path(path if isinstance(path, str) else huggingface_hub.hf_hub_download(name, file))
        for path, file in zip(cached, FILES, strict=True)
    ]
