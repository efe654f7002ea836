"""A call of Experts: its checks, and its launches.

sort, gather    the choices by expert, and a row of x for each; a few tokens need neither
gate_up         a grouped product, with the activation in its epilogue
down            another
combine         each token's weighted sum
"""

import functools
from collections.abc import Mapping

import numpy as np

from cukern import reference
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, integer, require
from cukern.ops.experts import schedule
from cukern.ops.experts.matrices import LayerSpec
from cukern.ops.experts.routing import plan_combine, plan_gather, plan_sort
from cukern.ops.experts.stack import OTHER_ARRAYS, StackLayout
from cukern.ops.linear import product as plain
from cukern.ops.linear.epilogue import Epilogue
from cukern.ops.linear.fusion import check_input, check_residual
from cukern.ops.quantized_linear import general, hopper, mma, tiled
from cukern.ops.quantized_linear.tiles import MAX_EXTENT
from cukern.ops.quantized_linear.tiling import plan_untile
from cukern.ops.weight import Parts, part_operands
from cukern.quantized.formats.format import Format
from cukern.runtime.declaration import Declaration, Launch
from cukern.runtime.grouping import Grouping, Routing
from cukern.runtime.heads import INDEX_TYPES, Indexes
from cukern.runtime.layout import Layout, Rows, whole_vectors
from cukern.runtime.op import Op, Outputs, Scratch, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.target import Target
from cukern.values import FLOAT32, UINT32, DType, require_dtype


def _check(
    x: Layout, weights: Layout, experts: Layout, residual: Layout | None, layer_spec: LayerSpec
) -> Outputs:
    require_dtype("x", x.dtype, *layer_spec.dtypes)
    check_input(x, layer_spec.hidden)
    check_residual(residual, x.shape, x.dtype)
    require_dtype("weights", weights.dtype, *dict.fromkeys((FLOAT32, x.dtype)))
    require_dtype("experts", experts.dtype, *INDEX_TYPES)
    if len(experts.shape) != len(x.shape) or experts.shape[:-1] != x.shape[:-1]:
        raise wrong_value("experts", f"x's leading axes {x.shape[:-1]}, and then k", experts.shape)
    require("weights", experts.shape, weights.shape)
    integer("the size of experts", experts.size, 0, MAX_EXTENT)
    integer("the last axis of experts", experts.shape[-1], 1, MAX_EXTENT)
    return [(x.shape, x.dtype)]


class _Products:
    """Plans the two grouped products of one call, into `steps`."""

    def __init__(
        self,
        target: Target,
        routing: Routing,
        layouts: list[StackLayout],
        dtype: DType,
        scratch: Scratch,
    ) -> None:
        self._target, self._dtype, self._scratch = target, dtype, scratch
        self.steps = list[Launch]()
        untiles = any(map(self._untiles, layouts))
        self._counts = scratch((routing.experts,), UINT32) if untiles else None
        widest = min(map(self._widest_block, layouts))
        nbytes = sum(each.expert_bytes for each in layouts)
        choices = (routing.choice_count, routing.experts, routing.k)
        self._load = schedule.likely_load(*choices, widest, nbytes, untiles, target)
        self._most_blocks = self._load.most_blocks(routing)
        if self._load.sorts:
            sort, routing = plan_sort(routing, self._load, self._counts, scratch)
            self.steps.append(sort)
        self.routing = routing

    def multiply(
        self, layout: StackLayout, held: Parts, x: Rows, x_has_tokens: bool, activation: str | None
    ) -> Rows:
        """Gives the result, which has a row for each choice. An `activation` is gated."""
        target, routing, load = self._target, self.routing, self._load
        by_tiles, token_factors = self._is_tiled(layout), None
        if by_tiles:
            token_factors = mma.plan_token_factors(
                target, x.dtype, routing.choice_count, self._scratch
            )
        suits = not by_tiles or mma.can_read(x)
        if (x_has_tokens and load.sorts) or held["orders"] or token_factors or not suits:
            gathered = self._rows(x.columns)
            self.steps.append(
                plan_gather(routing, x, x_has_tokens, held["orders"], gathered, token_factors)
            )
            x, x_has_tokens = gathered, False

        rows = layout.shape[1]
        grouping = Grouping(routing, x_has_tokens, bool(self.steps))
        out = self._rows(rows // 2 if activation else rows)
        epilogue = Epilogue(
            out, held["bias"], None, activation, bool(activation), layout.gate_first
        )
        if layout.decoding and by_tiles:
            product = tiled.Product(
                held["factors"], epilogue, grouping=grouping, one_block_each=load.one_block_each
            )
            tiles = layout.decoding.tiles._replace(rows=rows)
            if target.has_wgmma:
                on_hopper = schedule.on_hopper(tiles, load, self._most_blocks, target)
                launch = hopper.launch(held["codes"], layout.decoding, x, product, on_hopper)
            else:
                by_mma = schedule.by_mma(tiles, load, self._most_blocks, target)
                launch = mma.launch(
                    held["codes"], layout.decoding, x, product, by_mma, token_factors
                )
        else:
            launch = self._without_tiles(layout, held, x, epilogue, grouping)
        self.steps.append(launch)
        return out

    def _without_tiles(
        self, layout: StackLayout, held: Parts, x: Rows, epilogue: Epilogue, grouping: Grouping
    ) -> Launch:
        jobs = ceil_div(layout.shape[1], plain.STRIP_ROWS) * self._most_blocks
        if not layout.spec:
            return plain.launch_grouped(held["codes"], x, epilogue, jobs, grouping)
        parts: Parts = {name: held[name] for name in layout.spec.format.part_names}
        if (decoding := layout.decoding) and self._untiles(layout):
            untile, parts = plan_untile(parts, layout.spec, decoding, self._scratch, self._counts)
            self.steps.append(untile)
            decoding = None
        return general.launch(parts, layout.spec, decoding, x, epilogue, jobs, grouping)

    def _rows(self, columns: int) -> Rows:
        """One for each choice, with room for whole vectors."""
        shape = (self.routing.choice_count, columns)
        room = self._scratch((shape[0], whole_vectors(columns, self._dtype)), self._dtype)
        return room._replace(shape=shape, columns=columns)

    def _is_tiled(self, layout: StackLayout) -> bool:
        """Whether a tiled kernel takes the product."""
        return layout.decoding is not None and self._dtype != FLOAT32

    def _untiles(self, layout: StackLayout) -> bool:
        """Whether the general kernel takes the product, and needs the codes out of their tiles."""
        from_tiles = self._is_tiled(layout) or (layout.format and layout.format.read_from_tiles)
        return layout.decoding is not None and not from_tiles

    def _widest_block(self, layout: StackLayout) -> int:
        """The most tokens that the product's kernel takes in a token block."""
        if self._is_tiled(layout):
            return max(schedule.widths_of_tiled_kernel(self._target))
        return (
            general.job_tokens(self._target, self._dtype) if layout.spec else plain.GROUPED_TOKENS
        )


def _plan(
    target: Target,
    gate_up: Mapping[str, Rows],
    down: Mapping[str, Rows],
    x: Rows,
    weights: Rows,
    experts: Indexes,
    residual: Rows | None,
    out: Rows,
    layer_spec: LayerSpec,
    gate_up_layout: StackLayout,
    down_layout: StackLayout,
    activation: str,
    scratch: Scratch,
) -> list[Launch]:
    unsorted = Routing(experts, layer_spec.experts, weights.size, k=weights.shape[-1])
    products = _Products(target, unsorted, [gate_up_layout, down_layout], x.dtype, scratch)
    inner = products.multiply(gate_up_layout, gate_up, x, x_has_tokens=True, activation=activation)
    results = products.multiply(down_layout, down, inner, x_has_tokens=False, activation=None)
    return [*products.steps, plan_combine(products.routing, results, weights, residual, out)]


def _held(name: str, format: Format | None) -> list[Operand]:
    plain = [Operand(name, row_axis=-1, part_of=(name, "codes"))]
    others = [Operand(f"{name}.{n}", optional=True, part_of=(name, n)) for n in OTHER_ARRAYS]
    parts = part_operands(name, format) if format else plain
    return [each._replace(private=True) for each in (*parts, *others)]


_INPUTS = [
    Operand("x", row_axis=-1),
    Operand("weights"),
    Operand("experts", view=Indexes.flat),
    Operand("residual", row_axis=-1, optional=True, in_place=True),
]
_OUTPUTS = [Operand("out", row_axis=-1)]


@functools.cache
def op(tiled_kernel: Declaration, gate_up: Format | None, down: Format | None) -> Op:
    """For weights of these formats, or plain ones. `tiled_kernel` is the one that suits the GPU."""
    return Op(
        tiled_kernel,
        [*_held("gate_up", gate_up), *_held("down", down), *_INPUTS],
        _OUTPUTS,
        options=dict.fromkeys(
            ("layer_spec", "gate_up_layout", "down_layout", "activation"), unchecked
        ),
        check=_check,
        plan=_plan,
    )


def _reference(
    x: np.ndarray,
    weights: np.ndarray,
    experts: np.ndarray,
    residual: np.ndarray | None,
    layer: reference.Experts,
) -> np.ndarray:
    return layer(x, weights, experts, residual=residual)


ON_HOST = Op(
    mma.OP.kernel,
    [Operand("gate_up"), *_INPUTS],
    _OUTPUTS,
    options=dict.fromkeys(("layer_spec", "layer"), unchecked),
    check=_check,
    plan=lambda: [],
    reference=_reference,
)
"""A call's checks, and then the reference. `gate_up` is any array of it, which tells the place."""
