"""Rewrites that happen once, at load. None of them depends on the sizes of the inputs."""

from collections.abc import Collection

from calrt_async.compiler import watching
from calrt_async.compiler.draft import Draft, Rule
from calrt_async.compiler.passes import (
    attention_operators,
    bfloat16,
    classic,
    cleanup,
    decompose,
    divisions,
    faint_weights,
    fusion,
    gaps,
    halves,
    hoisting,
    joining,
    matrices,
    packing,
    patterns,
    quantized,
    requantization,
    rotary,
)
from calrt_async.core.arguments import Precision

OPTIMISATIONS = (
    "fold", "merge", "halves", "integers", "patterns", "pack", "winograd", "hoist", "fuse",
)  # fmt: skip
"""What `compile_graph(disable=...)` can turn off. docs/performance.md describes each."""


def optimise(draft: Draft, disable: Collection[str], precision: Precision = "float32") -> None:
    """Every rewrite keeps to the rule in docs/numerics.md, but the one that `precision` allows."""
    if precision != "bfloat16" or "pack" in disable or not bfloat16.is_faster():
        disable = {*disable, "bfloat16"}
    if not any(call.bodies for call in draft.calls):
        disable = {*disable, "hoist"}  # which spares four passes

    def apply(*steps: tuple[str, Rule]) -> None:
        for name, rule in steps:
            if name not in disable:
                draft.rewrite(rule)

    apply(
        ("", cleanup.drop_identities),
        ("hoist", hoisting.gather_appended),
        ("hoist", hoisting.drop_idle_state),
        ("fold", cleanup.fold_portably),
        ("merge", cleanup.merge_twins),
        ("fold", cleanup.settle_casts),
        ("", gaps.fill_dtypes),
    )
    draft.scope.watched = watching.find_watched(draft)
    apply(
        ("", classic.spell_out),
        ("halves", halves.Widener(halves.find_rounded(draft), packs="pack" not in disable)),
        ("", attention_operators.take_apart),
        ("integers", requantization.prefer_unsigned),
        ("integers", quantized.use_integer_products),
        ("integers", requantization.join_codes),
        ("integers", requantization.skip_round_trip),
        ("pack", matrices.multiply_blocks),
        ("fold", cleanup.fold),
        ("integers", quantized.decompose),
        ("patterns", rotary.recognise),
        ("patterns", patterns.recognise),
        ("", decompose.decompose),
        ("hoist", hoisting.multiply_all_rows),
        ("bfloat16", bfloat16.multiply),
        ("pack", packing.Packer(winograd="winograd" not in disable)),
    )
    apply(("pack", matrices.Tables(draft)))
    faint_weights.drop(draft)
    if "fuse" not in disable:
        joining.join_products(draft)
    apply(
        ("integers", requantization.combine_scales),
        ("fuse", quantized.fuse_integer_bias),
        ("fuse", divisions.multiply_instead),
        ("hoist", hoisting.hoist),
    )
    if "fuse" not in disable:
        fusion.fuse(draft, draft.shape_derived())
