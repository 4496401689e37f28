"""Moves integer codes between the ways in which checkpoints pack them. Each way is a stream of
bits with the first code in the lowest, as ours is."""

from __future__ import annotations

import numpy as np

from lowp_sycl.models.mapped import Bytes
from lowp_sycl.models.safetensors.coded import Host
from lowp_sycl.ops.operand import ceil_div


def sign_bits(bits: int) -> np.uint8:
    """Flipping these bits of a byte goes between two's complement and codes that start at 0."""
    return np.uint8(0x88 if bits == 4 else 0x80)


def words(codes: int, bits: int) -> int:
    """The 32-bit words that so many codes take."""
    return ceil_div(codes * bits, 32)


def in_whole_words(rows: Bytes) -> Bytes:
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % 4)]) if rows.shape[1] % 4 else rows


def unpacked(rows: Host, count: int, bits: int) -> Bytes:
    """A byte for each of the first `count` codes in each row."""
    data = np.ascontiguousarray(rows).view(np.uint8)
    if bits == 4:
        data = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    elif bits != 8:
        each = np.unpackbits(data, -1, count * bits, "little").reshape(
            *data.shape[:-1], count, bits
        )
        data = np.packbits(each, -1, "little")[..., 0]
    return data[..., :count]


def packed(codes: Bytes, bits: int) -> Bytes:
    """Rows of codes of 4 or 8 bits, each padded to whole bytes."""
    if bits == 8:
        return codes
    even = np.pad(codes & 15, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    pairs: Bytes = even[..., ::2] | even[..., 1::2] << 4
    return pairs
