"""The plan of long rows that csrc/cuda/plan.h describes, made in plain Python."""

import torch

LISTED_ROW = 32
NO_SPLITS, ANY_SPLITS, FEW_SPLITS = range(3)


def _length_class(length):
    dropped = max(length.bit_length() - 4, 0)
    return length >> dropped << dropped


def _records(offsets, rank, count_parts):
    lengths = offsets.diff()
    listed = (lengths >= LISTED_ROW).nonzero()[:, 0]
    rows = zip(listed.tolist(), offsets[listed].tolist(), lengths[listed].tolist(), strict=True)
    words = []
    for row, begin, length in sorted(rows, key=lambda row: -rank(row[2])):
        parts = count_parts(length)
        for part in range(parts):
            end = begin + length // parts + (part < length % parts)
            words += row, begin, end, 0 if part else parts
            begin = end
    return words


def plan_for(offsets, form="trimmed", split_row=256):
    """`form` is "trimmed", "padded", or "saved" for the plan that the first release made."""
    if form == "saved":
        words = _records(offsets, int, lambda length: (length - 1) // 1024 + 1)
    else:
        words = _records(offsets, _length_class, lambda length: length // split_row + 1)
    if form == "padded":
        words += [0] * (4 * (int(offsets[-1]) // LISTED_ROW + 2) + ANY_SPLITS - len(words))
    elif 0 in words[3::4]:
        words += [0] * (ANY_SPLITS if form == "saved" else FEW_SPLITS)
    return torch.tensor(words, dtype=torch.int32)
