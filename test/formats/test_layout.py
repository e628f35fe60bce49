import torch
from helpers import ADAMW
from hypothesis import given
from hypothesis import strategies as st

from lowbit.formats.layout import Layout

layouts = st.builds(Layout, st.integers(1, 9), st.integers(1, 300))


def test_blocks_stay_inside_long_rows_and_span_short_ones():
    assert Layout.of((7, 4, 32)) == (7, 128)
    assert Layout.of((7, 127)) == (1, 889)
    assert Layout.of((5000,)) == (1, 5000)
    assert Layout.of(()) == (1, 1)


@given(layouts, st.sampled_from([16, 64, 1024]))
def test_regions_tile_the_tensor_in_order(layout, size):
    reached = 0
    for region in layout.regions(size):
        assert layout.start_of(region) == reached
        assert region.column % 16 == 0
        assert 0 < region.layout.numel <= size
        reached += region.layout.numel
    assert reached == layout.numel


@given(layouts, st.data())
def test_a_cover_holds_its_range_in_whole_blocks(layout, data):
    start = data.draw(st.integers(0, layout.numel - 1))
    stop = data.draw(st.integers(start + 1, layout.numel))
    region = layout.cover(start, stop, 16)
    end_column = region.column + region.layout.columns
    assert layout.start_of(region) <= start < stop <= layout.start_of(region) + region.layout.numel
    assert region.column % 16 == 0
    assert end_column % 16 == 0 or end_column == layout.columns


def test_sizes_past_two_to_the_31_are_laid_out_exactly():
    param = torch.nn.Parameter(torch.empty(2**31 + 257, device="meta"))
    param.grad = torch.empty_like(param)
    optimizer = ADAMW["4bit"]([param])
    optimizer.step()
    state = optimizer.state[param]["exp_avg"]
    assert state.codes.shape == (1, 2**30 + 129)
    assert state.scales.shape == (1, 2**24 + 3, 1)
    assert state[2**31 + 130 :].stored_bytes == 65 + 2 * 4
