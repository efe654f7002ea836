"""Split-KV: among how many blocks to divide a job's keys, if there are too few jobs for the GPU."""

from cukern.geometry import ceil_div
from cukern.runtime.target import Target
from cukern.tracing import decision

MOST_SCRATCH_BYTES = 32 * 2**20

_MOST_SPLITS = 16  # whose results one thread merges without a long wait
_START_STEPS, _MERGE_STEPS = 2, 4  # what a prefill block's start takes, and the second launch


@decision
def for_decoding(target: Target, jobs: int, steps: int) -> tuple[int, int]:
    """How many clusters share a job's keys, and the blocks in each.

    One cluster needs no scratch and no second launch, but may leave too many multiprocessors idle
    to keep memory busy. The weights of that choice were measured on an H100. One block would take
    `steps` steps over all the keys.
    """

    def room(size: int) -> int:
        """The blocks that a job can have, in clusters of that size, with all running at once."""
        return min(target.usable_processors(size) // jobs, steps) // size * size

    # An H100 holds no more clusters of 7 than of 8, which is fewer than usable_processors says.
    sizes = [size for size in range(1, target.cluster_blocks + 1) if size != 7]
    single = max(size for size in sizes if size == 1 or room(size))
    size = next((size for size in sizes[1:] if room(size) <= _MOST_SPLITS * size), sizes[-1])
    if room(size) > single and steps / single > 1.5 * ceil_div(steps, room(size)) + 3:
        return room(size) // size, size
    return 1, single


@decision
def for_prefill(resident: int, jobs: int, steps: int, most: int) -> int:
    """The quickest number of splits, up to `most`, if `resident` blocks run at once."""

    def time(splits: int) -> int:
        rounds = ceil_div(jobs * splits, resident)
        return rounds * (ceil_div(steps, splits) + _START_STEPS) + _MERGE_STEPS * (splits > 1)

    filling = (min(rounds * resident // jobs, most, 2 * _MOST_SPLITS) for rounds in (1, 2, 3))
    return min([1, *filter(None, filling)], key=time)
