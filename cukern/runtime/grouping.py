"""The structs of a grouped product, whose members cuda_src/linear/grouping.cuh explains."""

from typing import NamedTuple

from cukern.runtime.heads import Indexes
from cukern.runtime.layout import Rows
from cukern.runtime.structs import declare_struct

MAX_EXPERTS = 1024  # kMaxExperts

declare_struct(
    "Routing",
    """Indexes choices; const u32* token_blocks; const int* rows; u32 experts, choice_count;
    SmallDivisor k""",
)
declare_struct("Grouping", "Routing routing; bool x_has_tokens, routing_is_complete")


class Routing(NamedTuple):
    choices: Indexes
    experts: int
    choice_count: int
    k: int
    token_blocks: Rows | None = None
    rows: Rows | None = None


class Grouping(NamedTuple):
    routing: Routing
    x_has_tokens: bool
    routing_is_complete: bool
