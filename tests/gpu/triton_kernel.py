"""Apart from its test, since Triton must be there when a kernel is defined."""

import triton
import triton.language as tl


@triton.jit
def double(source, target, width: tl.constexpr):
    places = tl.program_id(0) * width + tl.arange(0, width)
    tl.store(target + places, 2 * tl.load(source + places))


@triton.jit
def double_each(table, width: tl.constexpr):
    first = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    places = first + tl.arange(0, width)
    tl.store(places, 2 * tl.load(places))
