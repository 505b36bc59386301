"""Convolutional networks: their regions, the layouts between those, and what stays with the runtime."""

import json

import numpy as np
import onnx_ir as ir
import pytest
from networks import NETWORKS, Network, feeds_for, images, random_network, residual

from ort_lite import InferenceSession, graphs
from ort_lite._compiler.scheduling.epilogues import ContractionGroup
from ort_lite.graphs._definitions.operators.blocked import block_size
from ort_lite.graphs._fusion import planner, replacement
from ort_lite.graphs._fusion.legality import classify_nodes
from ort_lite.graphs._model.document import Document
from support import IS_SOAK, quiet_options, stock

LAYERS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "MatMul")
SEEDS = 400 if IS_SOAK else 8


def assert_like_stock(session, model, *sizes):
    expected = stock(model)
    for feeds in (feeds_for(model, *size) for size in sizes):
        for found, wanted in zip(session.run(None, feeds), expected.run(None, feeds), strict=True):
            np.testing.assert_allclose(found, wanted, 0, 3e-5 * np.abs(wanted).max(initial=0), strict=True)


def planned(model):
    document = Document(model)
    return document, planner.plan(document.model, classify_nodes(document, {}), {})


def with_regions_as_functions(document, plan):
    """The stock runtime inlines them, which shows whether they are joined rightly, and compiles nothing."""
    replacement.replace(document, plan)
    for region in plan.regions:
        function = ir.serde.deserialize_function(region.code.function)
        document.model.functions[function.identifier()] = function
    return document.to_proto()[0]


def op_types_of(plan):
    return [" ".join(node.op_type for node in region.candidate.work) for region in plan.regions]


def nodes_that_ran(model, tmp_path, **keywords):
    options = quiet_options()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = InferenceSession(model, options, **keywords)
    assert_like_stock(session, model, (1, 8))
    with open(session.end_profiling(), encoding="utf-8") as file:
        return sorted(event["args"]["op_name"] for event in json.load(file) if event["name"].endswith("kernel_time"))


def test_a_layer_takes_the_maps_after_it_and_equal_blocks_share_kernels(every_region_gains):
    _, plan = planned(residual(16))
    block = ["Conv Relu", "Conv Add Relu"]
    assert op_types_of(plan) == ["Conv Relu", "MaxPool", *block, *block, "GlobalAveragePool", "MatMul Add"]
    assert [region.code for region in plan.regions[2:4]] == [region.code for region in plan.regions[4:6]]
    for region in plan.regions[1:6]:  # so nothing is transposed, and no map makes a pass of its own
        assert [type(group) for group in region.code.schedule.groups] == [ContractionGroup]


def test_a_tensor_that_the_caller_reads_too_has_both_layouts(every_region_gains):
    net = images(8)
    middle = net.Relu(net.conv("x", 8, 16))
    model = net.model(net.conv(middle, 16, 4), middle)
    first, second = planned(model)[1].regions
    assert [value.name for value in first.candidate.outline.outputs] == [middle, f"{middle}/channels_last"]
    assert second.code.signature.inputs[0].dims == ("n0", "n1", "n2", 16)
    session = InferenceSession(model, fuse=True)
    assert len(session.custom_nodes()) == 2
    assert [(x.name, x.shape[1]) for x in session.get_outputs()] == [
        (x.name, x.shape[1]) for x in stock(model).get_outputs()
    ]
    assert_like_stock(session, model, (2, 5), (1, 1))


def test_an_epilogue_stores_a_sum_beside_its_activation(every_region_gains):
    net = Network("batch", "height", "width", 12)
    total = net.Add(net.dense("x", 12, 12), "x")
    model = net.model(net.LeakyRelu(total), total)
    (region,) = planned(model)[1].regions
    assert [type(group) for group in region.code.schedule.groups] == [ContractionGroup]
    session = InferenceSession(model, fuse=True)
    assert len(session.custom_nodes()) == 1
    assert_like_stock(session, model, (2, 9), (1, 1), (0, 2))


@pytest.mark.parametrize("name", NETWORKS)
def test_every_layer_is_in_a_region_and_only_the_models_outputs_are_transposed(name, every_region_gains):
    model = NETWORKS[name](16)
    document, plan = planned(model)
    for value in (value for region in plan.regions for value in region.candidate.outline.outputs):
        shape = plan.facts.shape_of(value)
        assert value.is_graph_output() or len(shape) < 3 or shape[-1] <= 40, value.name  # which are the channels
    fused = with_regions_as_functions(document, plan)
    assert not [node.name for node in fused.graph.node if node.op_type in (*LAYERS, "Transpose")]
    assert_like_stock(stock(fused), model, (2, 8))


@pytest.mark.sweep
@pytest.mark.parametrize("name", NETWORKS if IS_SOAK else ["generator", "shuffle_units"])
def test_a_compiled_network_agrees_with_the_stock_runtime(name, every_region_gains):
    model = NETWORKS[name](16)
    session = InferenceSession(model, fuse=True)
    replaced = {name for record in session.custom_nodes() for name in record.replaced}
    assert len(replaced) >= sum(node.op_type in LAYERS for node in model.graph.node)
    assert_like_stock(session, model, (1, 24), (3, 4))


@pytest.mark.parametrize("seed", [pytest.param(x, marks=[pytest.mark.sweep] * (x > 1)) for x in range(SEEDS)])
def test_the_regions_of_a_random_network_fit_together(seed, request):
    if seed % 3:  # otherwise some regions are declined
        request.getfixturevalue("every_region_gains")
    model = random_network(seed)
    fused = with_regions_as_functions(*planned(model))
    assert_like_stock(stock(fused), model, (1, 3), (2, 6))


@pytest.mark.skipif(not block_size(), reason="the runtime has no blocked layout on this processor")
def test_convolutions_that_stay_run_as_on_the_stock_runtime(monkeypatch, no_cached_models, tmp_path):
    model = residual(16)
    unfused = nodes_that_ran(model, tmp_path)
    assert "ReorderOutput" in unfused and "Add" not in unfused
    monkeypatch.setattr(planner, "LEAST_SHARE", 1e30)
    assert nodes_that_ran(model, tmp_path, fuse=True) == unfused


def test_a_convolution_with_a_subnormal_weight_is_a_region_however_small():
    def regions(weight):
        net = Network(1, 4, 3)
        return op_types_of(planned(net.model(net.Conv("x", np.full((4, 4, 1), weight, np.float32))))[1])

    assert (regions(1e-37), regions(1e-39)) == ([], ["Conv"])


def test_a_file_leaves_the_layers_to_the_runtime(every_region_gains):
    net = images(8)
    rewrite = graphs.optimize(net.model(net.Sin(net.conv(net.Relu(net.conv("x", 8, 8)), 8, 8))), fuse=True)
    assert [found.op_type for found in rewrite.changed] == ["Sin"]
