"""What keeps kernels in their registers on Intel's Data Center GPU Max.

Its compiler puts 32 items in a thread even where they spill. So any kernel may take twice the
registers, where the compiler finds that it needs them. A module's manifest may also ask for a
sub-group size on Max. That is added as it is loaded, since other devices may lack that size.
"""

from __future__ import annotations

import re
from array import array

from lowp_sycl.runtime.probe import Capabilities

#: SPIR-V's numbers for three opcodes, an execution mode, and the capability that this needs.
_ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY, _SUBGROUP_SIZE, _SUBGROUP_DISPATCH = 15, 16, 17, 35, 58
_HEADER_WORDS = 5


def is_max(caps: Capabilities) -> bool:
    """Older drivers name it by its device id."""
    return "Intel" in caps.vendor and bool(re.search(r"GPU Max|\[0x0bd", caps.name))


def with_sub_group(spirv: bytes, size: int) -> bytes:
    """The module, made to require that sub-group size."""
    words, place = array("I", spirv), _HEADER_WORDS
    # An instruction's first word holds its length and its opcode. A module has one entry point,
    # and its modes follow that.
    while words[place] & 0xFFFF != _ENTRY_POINT:
        place += words[place] >> 16
    entry, after = words[place + 2], place + (words[place] >> 16)
    words[after:after] = array("I", [4 << 16 | _EXECUTION_MODE, entry, _SUBGROUP_SIZE, size])
    words[_HEADER_WORDS:_HEADER_WORDS] = array("I", [2 << 16 | _CAPABILITY, _SUBGROUP_DISPATCH])
    # That capability came with version 1.1, which the header's second word gives.
    words[1] = max(words[1], 0x10100)
    return words.tobytes()
