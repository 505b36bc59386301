import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import assert_same, f32, node_model, normal, stock

ONE_BIN = {"pooled_h": 1, "pooled_w": 1}
GRID = np.arange(1, 65, dtype=np.float32).reshape(1, 8, 8, 1)


def check(run, features, rois, pooled_h, pooled_w, scale=1.0):
    """Against MaxRoiPool, in both layouts and both orders. ``features`` is NCHW, and holds float32 numbers."""
    model, feeds = node_model(
        "MaxRoiPool", [f32(features), f32(rois)], pooled_shape=[pooled_h, pooled_w], spatial_scale=scale
    )
    expected = stock(model).run(None, feeds)[0].astype(features.dtype)
    sizes = {"pooled_h": pooled_h, "pooled_w": pooled_w, "scale": scale}
    assert_same(run("ROIPooling", features, rois, box_order="xyxy", layout="NCHW", **sizes), expected)
    channels_last = run("ROIPooling", features.transpose(0, 2, 3, 1).copy(), rois[:, [0, 2, 1, 4, 3]].copy(), **sizes)
    assert_same(channels_last, expected.transpose(0, 2, 3, 1))


def boxes(count, images, size, seed=0):
    """Some are off the map, some inside out, and many have corners on halves."""
    generator = np.random.default_rng(seed)
    corners = generator.integers(-8, 2 * size + 8, (count, 2)) / 2
    ends = corners + generator.integers(-4, 2 * size, (count, 2)) / 2
    return f32(np.column_stack([generator.integers(0, images, count), corners, ends]))


def test_halves_round_away_from_zero(run):
    assert run("ROIPooling", GRID, f32([[0, 0, 0, 5, 5]]), scale=0.5, **ONE_BIN).item() == 28


def test_a_box_off_the_map_gives_zeros(run):
    assert_same(
        run("ROIPooling", -GRID, f32([[0, 20, 20, 30, 30]]), pooled_h=2, pooled_w=2), np.zeros((1, 2, 2, 1), "f")
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_nan_is_skipped_and_the_start_is_the_lowest_finite_value(run, dtype, layout):
    for cells, expected in [
        ([np.nan, -3, np.nan], -3),
        ([np.nan, -np.inf, np.nan], np.finfo(dtype).min),
        ([1, np.inf, 2], np.inf),
    ]:
        features = np.array(cells, dtype).reshape((1, 1, 3, 1) if layout == "NHWC" else (1, 1, 1, 3))
        assert (
            run("ROIPooling", features, np.array([[0, 0, 0, 0, 2]], dtype), layout=layout, **ONE_BIN).item() == expected
        )


def test_the_last_of_two_zeros_wins_as_in_the_built_in(run):
    check(run, np.copysign(np.float32(0), normal(1, 9, 6, 6)), boxes(20, 1, 6), 2, 2)


@pytest.mark.parametrize("extent", [31, 57, 62])
def test_bin_edges_are_computed_in_float32(run, extent):
    check(run, np.arange(70 * 70, dtype=np.float32).reshape(1, 1, 70, 70), f32([[0, 1, 2, extent, extent + 1]]), 7, 7)


@given(
    st.sampled_from([1, 2, 3, 8, 9, 19, 63, 64, 65, 131]),
    st.sampled_from([1, 7, 40]),
    st.sampled_from([(1, 1), (2, 3), (7, 7), (9, 8)]),
)
def test_against_the_built_in(run, channels, count, bins):
    check(run, normal(2, channels, 11, 14), boxes(count, 2, 24, channels), *bins, scale=0.5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_work_that_threads_share(run, dtype):
    features = normal(2, 150, 13, 17, dtype=np.float16).astype(dtype)
    rois = boxes(600, 2, 15).astype(dtype)
    check(run, features, rois[np.argsort(rois[:, 0])], 2, 2)


@pytest.mark.parametrize("channels", [1, 5, 70])
def test_many_boxes_that_overlap_on_each_image(run, channels):
    features = np.minimum(normal(3, channels, 9, 10), 0)
    features[1] = np.copysign(features[1], normal(channels, 9, 10)) * (features[1] < -1)  # zeros of both signs
    features[2] = normal(channels, 9, 10) - 9
    rois = np.tile(boxes(300, 3, 9), (3, 1))
    check(run, features, rois[np.argsort(rois[:, 0])], 2, 3)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("channels", [1, 2, 3, 8])
def test_bins_wider_than_a_vector(run, channels, dtype):
    features = normal(3, channels, 5, 70, dtype=np.float16).astype(dtype)
    features[1] = np.copysign(0, features[1])  # zeros of both signs
    features[2] -= 9
    rois = [[image, 0, left, 4, left + extent] for image in range(3) for left in (-3, 1) for extent in range(0, 75, 3)]
    check(run, features, np.array(rois, dtype), 2, 2)


@pytest.mark.parametrize("channels", [2, 3, 4, 7])
@pytest.mark.parametrize("count", [2, 30], ids=["apart", "overlapping"])
def test_large_bins_of_few_channels(run, channels, count):
    features = normal(2, channels, 41, 45)
    features[1, 1] = np.copysign(0, features[1, 1])
    for image in (0, 1):
        rois = f32([[image, k % 5, k % 7, 44 - k % 3, 40 - k % 11] for k in range(count)])
        check(run, features, rois, 3, 2)


def test_a_minus_zero_in_one_block_of_channels(run):
    features = normal(1, 200, 7, 8)
    features[:, 131] = np.copysign(0, features[:, 131])
    check(run, features, boxes(200, 1, 8), 2, 2)


@pytest.mark.parametrize("extent", [9, 60], ids=["small bins", "large bins"])
def test_few_boxes_on_a_large_map(run, extent):
    rois = f32([[1, -3, 70, extent, 70 + extent], [0, 50, 5, 47 + extent, extent], [1, 200, 0, 210, 9]])
    check(run, normal(2, 67, 90, 100), rois, 3, 2)


def test_nan_is_skipped_in_wide_bins(run):
    features = np.full((1, 2, 40, 1), np.nan, np.float32)
    features[0, 0, 17] = -5
    pooled = run("ROIPooling", features, f32([[0, 0, 0, 1, 39]]), pooled_h=2, pooled_w=1)
    assert pooled.ravel().tolist() == [-5, np.finfo("f").min]


def test_nan_is_skipped_where_many_boxes_overlap(run):
    features = np.where(GRID % 3 == 1, GRID, np.float32(np.nan))
    features[:, :4, :4] = np.nan
    pooled = run("ROIPooling", features, f32([[0, 0, 0, 7, 7]] * 20), pooled_h=2, pooled_w=2)
    assert pooled.reshape(20, 4).tolist() == [[np.finfo("f").min, 31, 58, 64]] * 20


@pytest.mark.sweep
@pytest.mark.parametrize("channels", [2048, 2051])
def test_an_output_too_large_for_the_cache(run, channels):
    check(run, normal(1, channels, 4, 5), boxes(530, 1, 4), 2, 2)


@pytest.mark.parametrize("shape", [(1, 0, 4, 2), (1, 4, 4, 0)])
def test_empty_input(run, shape):
    assert_same(
        run("ROIPooling", normal(*shape), f32([[0, 0, 0, 1, 1]]), **ONE_BIN), np.zeros((1, 1, 1, shape[3]), "f")
    )
    assert run("ROIPooling", GRID, normal(0, 5), pooled_h=2, pooled_w=3).shape == (0, 2, 3, 1)


def test_a_batch_index_is_truncated(run):
    assert run("ROIPooling", GRID, f32([[-0.5, 0, 0, 0, 0], [0.9, 0, 0, 0, 1]]), **ONE_BIN).ravel().tolist() == [1, 2]


def test_refusals(run):
    box = f32([[0, 0, 0, 1, 1]])
    run.refuses(
        r"rois has the shape \[1, 4\], but must be \[R, 5\]", "ROIPooling", GRID, box[:, :4], at_load=True, **ONE_BIN
    )
    run.refuses(
        r"features has the shape \[8, 8, 1\], but must have rank 4", "ROIPooling", GRID[0], box, at_load=True, **ONE_BIN
    )
    run.refuses(
        "'rois' is float64, but must have the type of 'features'",
        "ROIPooling",
        GRID,
        box.astype(float),
        at_load=True,
        **ONE_BIN,
    )
    run.refuses("'pooled_w' is required", "ROIPooling", GRID, box, pooled_h=1, at_load=True)
    run.refuses("pooled_h is 0", "ROIPooling", GRID, box, pooled_h=0, pooled_w=1, at_load=True)
    run.refuses("'layout' is 'nchw'", "ROIPooling", GRID, box, layout="nchw", at_load=True, **ONE_BIN)
    for scale in (0.0, -1.0, np.inf, np.nan):
        run.refuses(f"scale is {scale:g}", "ROIPooling", GRID, box, scale=scale, at_load=True, **ONE_BIN)
    for image in (-1, 1, np.nan):
        run.refuses(
            rf"box 1 has the batch index {image}, but must be in \[0, 1\)",
            "ROIPooling",
            GRID,
            f32([box[0], [image, 0, 0, 1, 1]]),
            **ONE_BIN,
        )
    for corner in (np.nan, -np.inf, 2.0**29 + 64):
        run.refuses(
            f"box 0 has the scaled corner {corner:.9g}", "ROIPooling", GRID, f32([[0, 0, 0, corner, 1]]), **ONE_BIN
        )
