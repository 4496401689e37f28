"""Cuts documents into chunks of tokens, as llama-perplexity and llama-imatrix do. Only about as
much text as is used is held in memory and tokenized."""

from __future__ import annotations

import array
import heapq
import itertools
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.tokenizers import load_tokenizer
from lowp_sycl.jobs.data import Corpus
from lowp_sycl.jobs.documents import Document

CHUNK_TOKENS = 512
#: The tokens that go through a model together. More gain nothing on a CPU, and take memory.
BATCH_TOKENS = 2048
#: Of each file, folder or data set, no more than this many characters are read.
MOST_CHARACTERS = 64 << 20
#: Calibration chooses among passages of about a chunk's length.
_PASSAGE_CHARACTERS = 2048
#: It holds this many characters for each token that it needs, which is ample in any language.
_CHARACTERS_PER_TOKEN = 12
#: A tokenizer takes over a hundred bytes for each character that it is given at once.
_TOKENIZED_CHARACTERS = 1 << 18


class Passage(NamedTuple):
    #: Its place among all, and the number of its document.
    number: int
    document: int
    text: str


def _cut(parts: Iterable[str]) -> Iterator[str]:
    """A text in passages that end where a token would: before a line or a word, if there is one."""
    rest = ""
    for part in parts:
        rest, start = rest + part, 0
        while len(rest) - start > _PASSAGE_CHARACTERS:
            window = rest[start : start + _PASSAGE_CHARACTERS]
            found = re.match(r"(?s).{1024,}\S(\n(?=\S)|(?= \S))", window)
            yield window[: found.end() if found else None]
            start += found.end() if found else len(window)
        rest = rest[start:]
    if rest.strip():
        yield rest


def in_batches(chunks: torch.Tensor, most_tokens: int = BATCH_TOKENS) -> list[torch.Tensor]:
    return list(chunks.split(max(min(most_tokens, BATCH_TOKENS) // chunks.shape[1], 1)))


class _Reservoir:
    """A random sample of each source's passages: those with the highest keys."""

    def __init__(self) -> None:
        self._heaps: list[list[tuple[float, Passage]]] = []
        self._sizes: list[int] = []
        #: In characters.
        self.size = 0

    def start_source(self) -> None:
        self._heaps.append([])
        self._sizes.append(0)

    def add(self, passage: Passage, key: float) -> None:
        heapq.heappush(self._heaps[-1], (key, passage))
        self._sizes[-1] += len(passage.text)
        self.size += len(passage.text)

    def shrink(self, least: int) -> None:
        """Takes from the largest sample, and leaves at least so many characters."""
        while self.size > least + _PASSAGE_CHARACTERS:
            largest = self._sizes.index(max(self._sizes))
            size = len(heapq.heappop(self._heaps[largest])[1].text)
            self._sizes[largest] -= size
            self.size -= size

    def passages(self) -> list[Passage]:
        return sorted(passage for heap in self._heaps for _, passage in heap)


class Chunker:
    def __init__(self, model: Path, config: Any) -> None:
        """`model` has the tokenizer. `config` is transformers' object."""
        self._model, config = model, config.get_text_config()
        self.tokenizer = tokenizer = load_tokenizer(model)
        self._vocabulary = getattr(config, "vocab_size", None)
        limits = getattr(config, "max_position_embeddings", None), tokenizer.model_max_length
        self.length = min([CHUNK_TOKENS, *(int(x) for x in limits if x and x > 0)])
        #: What the tokenizer puts before every text.
        self.first = [k for k in tokenizer("a")["input_ids"][:1] if k == tokenizer.bos_token_id]
        self.notices: list[str] = []

    def _parts(self, document: Document) -> Iterable[str]:
        if document.chat is None:
            return document.parts
        if not self.tokenizer.chat_template:
            notice = f"{self._model} has no chat template, so chats are read as plain text"
            self.notices += [notice] * (notice not in self.notices)
            return ["\n\n".join(str(message["content"]) for message in document.chat)]
        try:
            return [
                self.tokenizer.apply_chat_template(document.chat, document.tools, tokenize=False)
            ]
        except Exception as error:
            cause = skeleton.first_line(error)
            raise LowpValueError(f"the model's template refuses a chat ({cause})") from error

    def _passages(self, corpus: Corpus) -> Iterator[Iterator[Passage]]:
        """Those of each source."""
        numbers, documents = itertools.count(), itertools.count()

        def of(source: Iterable[Document]) -> Iterator[Passage]:
            size = 0
            for own, document in zip(documents, source, strict=False):
                for text in _cut(self._parts(document)):
                    yield Passage(next(numbers), own, text)
                    if (size := size + len(text)) >= MOST_CHARACTERS:
                        most = f"{MOST_CHARACTERS >> 20} million characters"
                        self.notices.append(f"only the first {most} of the data are read")
                        return

        return map(of, corpus.sources)

    def _tokens(self, passages: Iterable[Passage]) -> Iterator[list[int]]:
        """The end token parts the documents, unless a chat's template has put one there."""
        end = self.tokenizer.eos_token_id
        last: list[int] = []
        for _, own in itertools.groupby(passages, lambda passage: passage.document):
            yield [end] * (bool(last) and end is not None and end not in last[-2:])
            texts, first = (passage.text for passage in own), self.first
            while text := "".join(
                itertools.islice(texts, _TOKENIZED_CHARACTERS // _PASSAGE_CHARACTERS)
            ):
                # JSON can hold half of a surrogate pair, as where a text was cut inside an emoji.
                text = text.encode(errors="replace").decode()
                with skeleton.quietly():
                    last = self.tokenizer(text, add_special_tokens=False)["input_ids"]
                yield last if last[:1] == first else first + last
                first = []

    def _chunks(
        self, passages: Iterable[Passage], corpus: Corpus, most: int | None
    ) -> torch.Tensor:
        ids, length = array.array("i"), self.length
        for some in self._tokens(passages):
            ids.extend(some)
            if most and len(ids) >= most * length:
                break
        if len(ids) < length:
            is_unsure = ids and not corpus.name
            hint = "; strings in a list are texts, and files are Paths" if is_unsure else ""
            raise LowpValueError(
                f"{corpus.name or 'the text'} has {len(ids):,} tokens, and {length} are needed, or "
                f"about {length * 3 // 4} words{hint}"
            )
        chunks = torch.frombuffer(ids, dtype=torch.int32)[: len(ids) // length * length]
        chunks = chunks.view(-1, length)[:most].long()
        if self._vocabulary and chunks.max() >= self._vocabulary:
            raise LowpValueError(f"{self._model}: its tokenizer has tokens that the model lacks")
        chunks[:, : len(self.first)] = torch.tensor(self.first, dtype=torch.long)
        return chunks

    def leading(self, corpus: Corpus, most: int | None) -> torch.Tensor:
        """A row of token ids for each whole chunk, from the start of the data on."""
        return self._chunks(itertools.chain.from_iterable(self._passages(corpus)), corpus, most)

    def spread(self, corpus: Corpus, most: int, seed: int) -> torch.Tensor:
        """The same, from all over the data. Each source has an equal share, as far as it lasts."""
        sample, draw = _Reservoir(), random.Random(seed).random
        for source in self._passages(corpus):
            sample.start_source()
            for passage in source:
                sample.add(passage, draw())
                sample.shrink(most * self.length * _CHARACTERS_PER_TOKEN)
        chunks = self._chunks(sample.passages(), corpus, None)
        if len(chunks) > most + 2:
            # Now it is known how many characters a chunk has.
            sample.shrink(sample.size * (most + 2) // len(chunks))
            chunks = self._chunks(sample.passages(), corpus, None)
        return chunks[torch.linspace(0, len(chunks) - 1, min(most, len(chunks))).round().long()]
