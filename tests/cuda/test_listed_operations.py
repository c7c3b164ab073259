"""Every kernel of every listed operation against the CPU's, on the inputs that it declares."""

import pytest
import torch
from cuda_cases import TYPE_NAMES, variant_id
from emulator.library import SHUFFLED
from plan_model import plan_for

LENGTHS, COLUMNS, HEADS = [3, 0, 70, 5, 1], 4, 3
# With three heads, these are moved in packs of up to 8, 1, 4 and 2 elements.
WIDTHS = 24, 9, 12, 6
SETTINGS = {"bool": True, "float": 0.5, "int": HEADS}


def pattern():
    """Its long row is split, so that the joins run."""
    offsets, entries = torch.tensor([0, *LENGTHS]).cumsum(0).int(), sum(LENGTHS)
    columns = torch.randint(COLUMNS, (entries,), dtype=torch.int32)
    order = torch.cat([run.sort().values for run in torch.randperm(entries).split(LENGTHS)])
    return offsets, columns, plan_for(offsets, split_row=64), order.int()


def operand(by, holds, width, dtype):
    """Small integers, whose sums are exact. Both tables follow the enums of `walks.h`."""
    rows = [len(LENGTHS), COLUMNS, sum(LENGTHS), sum(LENGTHS)][by]
    wide = torch.promote_types(dtype, torch.float32)
    return [
        torch.randint(-2, 3, (rows, width)).to(dtype),
        torch.randint(-2, 3, (rows,)).to(wide),
        torch.randint(-2, 3, (rows, HEADS)).to(wide),
        torch.randint(sum(LENGTHS), (rows, width)).to(
            torch.long if wide.itemsize == 8 else torch.int
        ),
    ][holds]


@pytest.mark.parametrize("dtype", TYPE_NAMES, ids=variant_id)
def test_every_variant_runs_and_agrees_with_the_cpu(emulator, tune, dtype):
    tune(min_split_row=64, long_row_per_split=1)
    emulator.thread_orders, sides = [SHUFFLED], pattern()
    for listed in emulator.library.operations:
        waiting = {name for name in listed.kernels if f" {TYPE_NAMES[dtype]}, " in name}
        assert bool(waiting) == (listed.takes_halves or dtype.itemsize > 2), listed.op
        op = getattr(torch.ops.gcnkern, listed.op).default
        settings = op._schema.arguments[len(sides) + len(listed.inputs) :]
        for width in WIDTHS:
            if not waiting:
                break
            inputs = [operand(*declared, width, dtype) for declared in listed.inputs]
            arguments = *sides, *inputs, *(SETTINGS[str(one.type)] for one in settings)
            found = getattr(emulator, listed.op)(*arguments)
            torch.testing.assert_close(found, op(*arguments), msg=f"{listed.op}, width {width}")
            waiting -= {launch.kernel for launch in emulator.launches}
        assert not waiting
