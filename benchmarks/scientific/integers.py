"""Bit twiddling and number theory."""

import numpy as np

from .table import ARRAYS, SCALARS, inputs


def checksum(data):
    """CRC-32, a bit at a time."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= int(byte)
        for _ in range(8):
            crc = (crc >> 1) ^ 0xEDB88320 if crc & 1 else crc >> 1
    return crc ^ 0xFFFFFFFF


@inputs(checksum, SCALARS, small=(1000,), large=(100_000,))
def _(random, n):
    return (random.integers(0, 256, n, np.uint8),)


def collatz(starts):
    """The start that takes the most steps to reach 1, and those steps."""
    best, longest = 1, 0
    for start in starts:
        n, steps = int(start), 0
        while n != 1:
            if n % 2 == 0:
                n //= 2
            else:
                n = 3 * n + 1
            steps += 1
        if steps > longest:
            best, longest = int(start), steps
    return best, longest


@inputs(collatz, SCALARS, small=(300,), large=(15_000,))
def _(random, limit):
    return (np.arange(1, limit),)


def count_bits(v):
    v = v - ((v >> 1) & 0x55555555)
    v = (v & 0x33333333) + ((v >> 2) & 0x33333333)
    return (((v + (v >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


def nearest_codes(queries, codes):
    """For each binary descriptor, the closest in Hamming distance."""
    distance = count_bits(queries[:, None, :] ^ codes[None, :, :]).sum(axis=2)
    return distance.argmin(axis=1), distance.min(axis=1)


@inputs(nearest_codes, ARRAYS, small=(25, 70), large=(400, 1500))
def _(random, queries, codes):
    return tuple(random.integers(0, 2**32, (n, 8), np.uint32) for n in (queries, codes))
