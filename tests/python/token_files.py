"""Token files, and the trainer's choice of batches, as the manual describes them."""

import numpy as np


def write_tokens(path, tokens):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(tokens)
    path.write_bytes(header.tobytes() + np.asarray(tokens, "<u2").tobytes())


def read_tokens(path):
    magic, version, count = np.fromfile(path, "<i4", 3)
    tokens = np.fromfile(
        path, {(20240520, 1): "<u2", (20240801, 7): "<u4"}[magic, version], offset=1024
    )
    assert len(tokens) == count
    return tokens


def philox(seed, stream, counter):
    """The first two words of Philox4x32-7, as one number."""
    low = 2**32 - 1
    words = [counter & low, counter >> 32, stream & low, stream >> 32]
    key = [seed & low, seed >> 32]
    for _ in range(7):
        first, second = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        words = [
            second >> 32 ^ words[1] ^ key[0],
            second & low,
            first >> 32 ^ words[3] ^ key[1],
            first & low,
        ]
        key = [key[0] + 0x9E3779B9 & low, key[1] + 0xBB67AE85 & low]
    return words[1] << 32 | words[0]


def training_batch(tokens, seed, step, batch, length):
    """A row per sequence: its inputs, and one more token."""
    places = len(tokens) - max(len(tokens) // 10, length + 1) - length
    starts = [philox(seed, 2 << 60 | step, i) % places for i in range(batch)]
    return np.stack([tokens[start : start + length + 1] for start in starts]).astype(np.int64)
