"""Random layers in the layouts of GPTQ and AWQ, packed with Python's integers."""

import torch
from checkpoints import write_folder

ROWS, COLUMNS = 32, 96


def in_words(codes, bits):
    """Each row as one long integer, the first code lowest, cut into signed 32-bit words."""
    numbers = [sum(code << bits * k for k, code in enumerate(row)) for row in codes.tolist()]
    size = codes.shape[1] * bits // 32
    return torch.tensor([[n >> 32 * k & 0xFFFFFFFF for k in range(size)] for n in numbers]).int()


def integer_layer(bits, group, shuffled, symmetric=False):
    """Codes (inputs, outputs), zero points, scales, each input's group, and the weight."""
    groups = torch.arange(COLUMNS) // (group if group > 0 else COLUMNS)
    groups = groups[torch.randperm(COLUMNS)] if shuffled else groups
    codes = torch.randint(1 << bits, (COLUMNS, ROWS))
    zeros = torch.randint(1 << bits, (int(groups.max()) + 1, ROWS))
    # In version 1 these borrow: within a word, twice in a row, and at the end of a word.
    zeros[0, [1, 4, 5, 15]] = 0
    if symmetric:
        zeros[:] = 1 << bits - 1
    scales = torch.rand(zeros.shape).half()
    return codes, zeros, scales, groups, ((codes - zeros[groups]) * scales.float()[groups]).T


def _zero_words(zeros, bits, storage):
    """As GPTQModel stores them."""
    if storage == "gptq_v2":
        return in_words(zeros, bits)
    if bits == 3:
        return in_words((zeros - 1) % 8, bits)
    return in_words(zeros, bits) - in_words(torch.ones_like(zeros), bits)


def packed_layer(module, storage, bits=4, group=32, shuffled=False, symmetric=False):
    """Its tensors and its weight. `storage` is "gptq", "gptq_v2" or "awq"."""
    codes, zeros, scales, groups, weight = integer_layer(bits, group, shuffled, symmetric)
    if storage == "awq":
        order = torch.arange(ROWS).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        tensors = {"qweight": in_words(codes[:, order], 4), "qzeros": in_words(zeros[:, order], 4)}
    else:
        tensors = {
            "qweight": in_words(codes.T, bits).T,
            "qzeros": _zero_words(zeros, bits, storage),
        }
    tensors |= {"scales": scales, "g_idx": groups.int()} if shuffled else {"scales": scales}
    return {f"{module}.{name}": x for name, x in tensors.items()}, weight


def gptq_folder(folder, bits=4, group=32, shuffled=True, storage="gptq", **config):
    tensors, weight = packed_layer("0", storage, bits, group, shuffled)
    scheme = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": shuffled}
    write_folder(folder, tensors, scheme | {"checkpoint_format": storage, **config})
    return weight
