"""Apart from its test, since Triton must be there when a kernel is defined."""

import triton
import triton.language as tl


@triton.jit
def double(source, target, width: tl.constexpr):
    places = tl.program_id(0) * width + tl.arange(0, width)
    tl.store(target + places, 2 * tl.load(source + places))
