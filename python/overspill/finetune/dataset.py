"""Keeps the tokenized data on disk, and deals it out in shuffled batches."""

import os
import zlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from overspill.finetune.encoding import Sequence

IGNORED_LABEL = -100
_TOKEN_BYTES = 4
# Padding is masked, so any token does; a tokenizer's own may be missing, or unknown to the model.
_PADDING = 0


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, torch.Tensor]
    tokens: int
    predicted_tokens: int


class Dataset:
    """An endless stream of sequences, reshuffled for each pass. It takes 16 bytes of RAM for each.

    A batch depends only on the seed and its position, so a run can start anywhere in the stream.
    """

    def __init__(
        self,
        sequences: Iterable[Sequence],
        file: IO[bytes],
        *,
        seed: int,
        encoder_decoder: bool,
    ) -> None:
        """Fills `file`, which must be empty and stay open."""
        self._file = file
        self._seed = seed
        self._encoder_decoder = encoder_decoder
        self._offsets = array("q", [0])
        self._pass = -1
        self._order = np.empty(0, np.int64)
        self.largest_token = 0
        crc = 0
        for sequence in sequences:
            tokens = np.array(sequence.tokens, np.int32)
            # A token that is only context is stored as its complement, which is negative.
            data = np.where(sequence.trained, tokens, ~tokens).tobytes()
            file.write(data)
            crc = zlib.crc32(data, crc)
            self._offsets.append(self._offsets[-1] + len(tokens))
            self.largest_token = max(self.largest_token, int(tokens.max()))
        file.flush()
        self.checksum = f"{zlib.crc32(self._offsets, crc):08x}"

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @property
    def tokens(self) -> int:
        return self._offsets[-1]

    def batch(self, index: int, size: int) -> Batch:
        rows = [self._row(position) for position in range(index * size, (index + 1) * size)]
        if self._encoder_decoder:
            sources = [~row[row < 0] for row in rows]
            labels = _padded([row[row >= 0] for row in rows])
            predicted = labels
        else:
            sources = [torch.where(row < 0, ~row, row) for row in rows]
            labels = _padded([row.masked_fill(row < 0, IGNORED_LABEL) for row in rows])
            predicted = labels[:, 1:]
        inputs = {
            "input_ids": _padded(sources, _PADDING),
            "attention_mask": _padded([torch.ones_like(source) for source in sources], 0),
            "labels": labels,
        }
        return Batch(inputs, sum(map(len, rows)), int((predicted != IGNORED_LABEL).sum()))

    def _row(self, position: int) -> torch.Tensor:
        pass_number, rank = divmod(position, len(self))
        if pass_number != self._pass:
            self._order = np.random.default_rng([self._seed, pass_number]).permutation(len(self))
            self._pass = pass_number
        start, end = self._offsets[self._order[rank] : self._order[rank] + 2]
        data = os.pread(self._file.fileno(), (end - start) * _TOKEN_BYTES, start * _TOKEN_BYTES)
        return torch.from_numpy(np.frombuffer(data, np.int32, end - start).astype(np.int64))


def _padded(rows: list[torch.Tensor], value: int = IGNORED_LABEL) -> torch.Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value)
