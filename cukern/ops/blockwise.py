"""The parameters by which kernels find a block's scale: see Blockwise in cuda_src/formats.cuh."""

NESTED = ("nested_scales", "nested_table", "nested_offset")
SIZES = {"log2_block_size": "u32", "log2_nested_block_size": "u32"}


def sizes(block_size: int, nested_block_size: int) -> dict[str, int]:
    """The arguments for SIZES."""
    logs = (size.bit_length() - 1 for size in (block_size, nested_block_size))
    return dict(zip(SIZES, logs, strict=True))
