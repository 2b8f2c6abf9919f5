"""What each of the main built-in passes does, as text in and text out."""

import pytest

from treadle import PipelineError
from treadle.testing import run_passes


def check(before, passes, after, **options):
    assert run_passes(before, *passes, **options) == run_passes(after)


def test_simplify_folds_constants_and_merges_equal_nodes():
    before = """graph(%x: float32(2)) {
      %c: float32(2) = constant(4, 9)
      %r = sqrt(%c)  %a = mul(%x, %r)  %b = mul(%x, %r)  %y = add(%a, %b)
      return %y }"""
    after = """graph(%x: float32(2)) {
      %r: float32(2) = constant(2, 3)
      %a = mul(%x, %r)  %y = add(%a, %a)
      return %y }"""
    check(before, ["simplify"], after)


def test_fold_views_joins_a_slice_and_a_transpose():
    before = """size n graph(%x: int8(n, 8)) {
      %s = view(%x, axes=[i0 < n, i1 < 4], indices=[i0, 2*i1])
      %t = view(%s, axes=[i0 < 4, i1 < n], indices=[i1, i0])
      return %t }"""
    after = "size n graph(%x: int8(n, 8)) { %t = view(%x, [i0 < 4, i1 < n], [i1, 2*i0]) return %t }"
    check(before, ["fold-views"], after)


def test_merge_reductions_gives_siblings_one_node():
    before = """graph(%x: float32(3, 8)) {
      %a = reduce(%x, reducer=fold(min), axes=[1])
      %b = reduce(%x, reducer=fold(max), axes=[1])
      return %a, %b }"""
    after = """graph(%x: float32(3, 8)) {
      %a, %b = reduce(%x, %x, axes=[1],
                      reducer=together([fold(min), fold(max)], [[float32], [float32]]))
      return %a, %b }"""
    check(before, ["merge-reductions"], after)


def test_fuse_gives_a_product_its_epilogue():
    before = """graph(%x: float32(4, 8), %w: float32(8, 8) fixed) {
      %p = matmul(%x, %w)  %y = tanh(%p)
      return %y }"""
    after = f"""graph(%x: float32(4, 8), %w: float32(8, 8) fixed) {{
      %y = fused(%x, %w, body={before})
      return %y }}"""
    check(before, ["fuse"], after)
    assert run_passes(before, {"pass": "fuse", "options": {"max_ops": 1}}).count("fused(") == 2


def test_vectorize_turns_a_loop_into_lanes():
    check(
        "kernel { global x: float32(8)  vector i < 4 { x[i] = neg(x[i + 4]) } }",
        ["vectorize"],
        "kernel { global x: float32(8)  x[for i < 4: i] = neg(x[for i < 4: i + 4]) }",
    )


def test_unroll_and_promote_registers_leave_no_private_array():
    before = """kernel { global x: int32(2)  private p: int32(2)
      unroll i < 2 { p[i] = x[i] }
      unroll j < 2 { x[j] = p[1 - j] } }"""
    unrolled = """kernel { global x: int32(2)  private p: int32(2)
      p[0] = x[0]  p[1] = x[1]  x[0] = p[1]  x[1] = p[0] }"""
    promoted = """kernel { global x: int32(2)
      a: int32 = 0  b: int32 = 0
      a = x[0]  b = x[1]  x[0] = b  x[1] = a }"""
    check(before, ["unroll"], unrolled)
    check(before, ["unroll", "promote-registers"], promoted)


def test_barriers_orders_a_tile_and_says_why():
    kernel = """kernel {{ global x: float32(64)  global y: float32(64)  local tile: float32(64)
      thread t < 64
      tile[t] = x[t]  {}  y[t] = tile[{}] }}"""
    ordered = kernel.format("barrier(tile: read after write)", "63 - t")
    check(kernel.format("", "63 - t"), ["barriers"], ordered)
    check(kernel.format("", "t"), ["barriers"], kernel.format("", "t"))


def test_a_pass_of_another_level_is_refused():
    with pytest.raises(PipelineError, match="the graph pass 'fuse' cannot run on a kernel"):
        run_passes("kernel {}", "fuse")
