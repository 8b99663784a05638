"""Embed free text with a pretrained sentence model, run by onnxruntime. Needs the `text` extra."""

import functools
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from jaxcl._core.arrays import divide
from jaxcl._core.codes import rows_by_code
from jaxcl._host.ids import check_known, listing
from jaxcl._host.notices import UnreadableTextWarning, warn
from jaxcl._host.terminal import progress
from jaxcl.tables.schema import TextColumns
from jaxcl.tables.sentence_files import FILES, SentenceFiles, TextSettings

# sentence-transformers/all-MiniLM-L6-v2, as ONNX. It is plain: its two `FILES` are all that it has.
DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
MOST_CHARACTERS = 10_000  # The rest of a text is not read.
TOKENS_AT_ONCE = 1024
TEXTS_WITHOUT_A_BAR = 512  # More than these get a progress bar.
# Each takes vectors (texts, tokens, width), and the first token that counts.
POOLINGS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "mean": lambda vectors, first: vectors[:, first:].mean(1),
    "max": lambda vectors, first: vectors[:, first:].max(1),
    "weightedmean": lambda x, first: np.average(x[:, first:], 1, np.arange(first, x.shape[1]) + 1),
    "cls": lambda vectors, _: vectors[:, 0],
    "lasttoken": lambda vectors, _: vectors[:, -1],
}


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
    name = str(model)
    revision = known.revision if known and known.model == name else None
    embedder = encoder(name, revision, bool(known and known.plain))
    found = TextColumns(tuple(texts), name, embedder.digest, embedder.width, embedder.revision)
    if known:
        known.check_same(found)
    embeddings = [
        embedder(own) * np.array(own, object).astype(bool)[:, None] for own in texts.values()
    ]
    return known or found, embeddings


class SentenceEncoder:
    """A sentence model. A text's embedding is pooled from its tokens', and scaled to length one.

    Args:
        files: Its files.
        plain: Whether to read the model as `TextColumns.plain` says.

    Attributes:
        width: The length of an embedding.
        digest: A hash of the model's files and settings.
        revision: The repository's commit, or None for a folder.
    """

    def __init__(self, files: SentenceFiles, plain: bool) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it as it loads.
        import onnxruntime
        import tokenizers

        vocabulary, network = (files.path(each).read_bytes() for each in FILES)
        self.revision, weights = files.revision, files.weights(network)
        self._settings = settings = TextSettings() if plain else files.settings()
        check_known("pooling", settings.pooling, POOLINGS)
        digest = hashlib.sha256(vocabulary)
        digest.update(network)
        for path in [] if plain else weights:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        if settings != TextSettings():
            digest.update(json.dumps(astuple(settings)).encode())
        self.digest = digest.hexdigest()

        tokenizer = tokenizers.Tokenizer.from_str(vocabulary.decode())
        tokenizer.padding = None
        tokenizer.truncation = tokenizers.Truncation(max_length=settings.most_tokens)
        self._tokenizer, words = tokenizer.compile(), json.loads(vocabulary)["model"]
        unknown = self._tokenizer.token_to_id(words.get("unk_token") or "")
        self._unknown = words.get("unk_id", unknown)
        # The tokens that pooling skips: all of the prompt's on its own, but for the closing one.
        skips_prompt = settings.prompt and not settings.pools_prompt
        self._skipped = len(self._tokens("")) - 1 if skips_prompt else 0
        providers = ["CPUExecutionProvider"]
        self._session = onnxruntime.InferenceSession(files.path(FILES[1]), providers=providers)
        self.width: int = self._pooled(np.array([self._tokens("a")])).shape[1]

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return the embeddings (texts, `width`).

        Only texts of one length run together. So nothing is padded, and no text's embedding
        depends on the other texts.
        """
        texts = [text[:MOST_CHARACTERS].encode(errors="replace").decode() for text in texts]
        tokens = [self._tokens(text) for text in texts]
        self._warn_of_unreadable(texts, tokens)
        embeddings = np.zeros((len(texts), self.width), np.float32)
        with progress(len(texts) > TEXTS_WITHOUT_A_BAR) as bars:
            bar = bars.add_task("Embedding", total=len(texts))
            for length, rows in rows_by_code(np.array([*map(len, tokens)], int)):
                batches = min(-(-len(rows) * length // TOKENS_AT_ONCE), len(rows))
                for batch in np.array_split(rows, batches) if length else ():
                    embeddings[batch] = self._pooled(np.array([tokens[row] for row in batch]))
                    bars.advance(bar, len(batch))
        return embeddings

    def _tokens(self, text: str) -> list[int]:
        text = self._settings.prompt + text
        return self._tokenizer.encode(text.lower() if self._settings.lower_case else text).ids

    def _warn_of_unreadable(self, texts: Sequence[str], tokens: Sequence[list[int]]) -> None:
        """Warn of texts that are half unknown tokens, or that differ only in unknown tokens."""
        alike, unreadable = defaultdict[Any, dict[str, str]](dict), set[str]()
        for text, own in zip(texts, tokens, strict=True):
            if self._unknown in own:
                alike[tuple(own)]["".join(text.casefold().split())] = text
                bare = self._tokenizer.encode(text, add_special_tokens=False).ids
                unreadable.update([text] if 2 * bare.count(self._unknown) >= len(bare) else [])
        if unreadable := unreadable.union(*(x.values() for x in alike.values() if len(x) > 1)):
            message = (
                f"The sentence model cannot read {listing(sorted(unreadable), 3)}: to it, all "
                "words and signs that it does not know are alike. Choose a text_model that knows "
                "these."
            )
            warn(UnreadableTextWarning(message))

    def _pooled(self, tokens: np.ndarray) -> np.ndarray:
        ones = np.ones_like(tokens)
        offered = {"input_ids": tokens, "attention_mask": ones, "token_type_ids": 0 * ones}
        offered["position_ids"] = ones.cumsum(1) - 1
        inputs = {x.name: offered[x.name].astype(np.int64) for x in self._session.get_inputs()}
        vectors = self._session.run(None, inputs)[0].astype(np.float32)  # float16 would overflow.
        if vectors.ndim == 3:  # Otherwise the network has pooled them itself.
            ways = self._settings.pooling
            vectors = np.hstack([POOLINGS[way](vectors, self._skipped) for way in ways])
        return divide(vectors, np.linalg.norm(vectors, axis=1, keepdims=True))


@functools.lru_cache(8)
def encoder(name: str, revision: str | None = None, plain: bool = False) -> SentenceEncoder:
    """Return the sentence model of a folder or a repository. Each commit is loaded only once."""
    try:
        if (files := SentenceFiles(name, revision)).revision == revision:
            return SentenceEncoder(files, plain or name == DEFAULT_MODEL)
    except ImportError:
        advice = "pip install '.[text]' in its clone"
        raise ValueError(f"text needs jaxcl's text extra: {advice}") from None
    except Exception as error:  # The three libraries raise errors of many kinds.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(
            f"the text model {name!r} cannot be fetched or read ({cause}). Check its name and "
            f"the network, or give as text_model a folder that holds {' and '.join(FILES)}."
        ) from None
    return encoder(name, files.revision, plain)
