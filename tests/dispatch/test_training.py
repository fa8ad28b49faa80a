"""Autograd, and the parts of torch that build on it."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, counting, output_of, start_python
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import megapick as mp
from megapick.core import state
from megapick.dispatch.autograd import KEPT_CASTS


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def labels(call):
    return [report.problem.label for report in mp.explain_model(call).reports]


def test_forward_and_each_gradient_are_tuned_and_stored_apart(conv):
    mp.set_execution_strategy("PROFILE")
    x, w = (tensor.requires_grad_() for tensor in conv)
    with counting() as cold:
        met = labels(lambda: mp.conv2d(x, w).sum().backward())
    mp.clear_algorithm_cache()
    with counting() as warm:
        mp.conv2d(x, w).sum().backward()
    assert met == ["conv2d", "conv2d_input_grad", "conv2d_weight_grad"]
    assert (cold.profiled, warm.profiled, warm.store_hits) == (3, 0, 3)


def test_only_the_needed_gradients_are_computed(conv):
    mp.set_execution_strategy("PROFILE")
    x, w = conv
    b = torch.zeros(6, requires_grad=True)
    assert labels(lambda: mp.conv2d(x, w, b).sum().backward()) == ["conv2d"]
    assert torch.equal(b.grad, torch.full((6,), 2.0 * 7 * 7))
    met = labels(lambda: mp.conv2d(x, w.requires_grad_()).sum().backward())
    assert met == ["conv2d", "conv2d_weight_grad"]


@pytest.mark.parametrize("needs", [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("conv2d", [(2, 3, 8, 8), (4, 3, 3, 3)]),
        ("linear", [(2, 5, 6), (7, 6)]),
        ("matmul", [(2, 1, 5, 6), (3, 6, 4)]),
    ],
)
def test_no_more_is_saved_than_torch_saves(name, shapes, needs):
    mp.configure(deny="torch")
    operands = [torch.randn(s, requires_grad=n) for s, n in zip(shapes, needs, strict=True)]
    theirs = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: theirs.append(t.numel()), print):
        (getattr(F, name, None) or torch.matmul)(*operands)
    output = getattr(mp, name)(*operands)
    assert 0 < sum(t.numel() for t in output.grad_fn.saved_tensors if t is not None) <= sum(theirs)


def test_under_autocast_calls_share_one_cast_of_a_parameter_until_backward():
    mp.configure(force="swapped")
    layer, x = mp.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    with torch.autocast("cpu"):
        outputs = [layer(x) for _ in range(3)]
    assert len({output.grad_fn.saved_tensors[1].data_ptr() for output in outputs}) == 1
    sum(outputs).sum().backward()
    assert not state.process[KEPT_CASTS]


def test_under_autocast_backward_has_the_weight_of_its_forward():
    mp.configure(force="swapped")

    def gradients_by(linear):
        torch.manual_seed(0)
        w, x, losses = nn.Parameter(torch.randn(8, 8)), torch.randn(4, 8, requires_grad=True), []
        for alias in w, w.data:
            with torch.autocast("cpu"):
                losses.append(linear(linear(x, w), w).float().square().sum())
            with torch.no_grad():
                alias.mul_(2)
        (first,) = torch.autograd.grad(sum(losses), x, create_graph=True)
        return [g.bfloat16() for g in (first, *torch.autograd.grad(first.square().sum(), w))]

    assert_all_near(gradients_by(mp.linear), gradients_by(F.linear))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_strided_batch_is_folded_into_rows_as_in_torchs_autograd(autocast):
    mp.set_execution_strategy("REPRODUCIBLE")  # which keeps megapick's node
    mp.configure(force="torch")
    x, w = torch.randn(4, 16, 6).mT.requires_grad_(), nn.Parameter(torch.randn(8, 16))
    grad = torch.randn(4, 8, 6).mT

    def step(linear):
        with torch.autocast("cpu", enabled=autocast):
            output = linear(x, w)
        return output, *torch.autograd.grad(output, (x, w), grad.to(output.dtype))

    step(mp.linear)
    with torch.profiler.profile() as profiled:
        results = step(mp.linear)
    names = {event.name for event in profiled.events()}
    assert "_OperatorBackward" in names
    assert "aten::bmm" not in names
    assert not any(gradient.requires_grad for gradient in results[1:])
    assert_all_near(results, step(F.linear))


def test_the_gradient_is_not_copied_for_the_bias_alone():
    mp.set_execution_strategy("REPRODUCIBLE")
    mp.configure(force="torch")
    bias = torch.randn(8, requires_grad=True)
    output, grad = mp.linear(torch.randn(4, 6, 16), torch.randn(8, 16), bias), torch.randn(4, 8, 6)
    with torch.profiler.profile() as profiled:
        (result,) = torch.autograd.grad(output, bias, grad.mT)
    names = {event.name for event in profiled.events()}
    assert "_OperatorBackward" in names
    assert "aten::contiguous" not in names
    torch.testing.assert_close(result, grad.sum((0, 2)))


def test_a_column_major_operand_gets_a_column_major_gradient():
    mp.configure(force="swapped")
    a, b = (tensor.T.detach().requires_grad_() for tensor in doubles((8, 9), (7, 8)))
    ours, theirs = (
        torch.autograd.grad(mm(a, b).square().sum(), (a, b)) for mm in (mp.mm, torch.mm)
    )
    assert_all_near(ours, theirs)
    assert [gradient.stride() for gradient in ours] == [gradient.stride() for gradient in theirs]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize(
    ("name", "rank", "options"),
    [("linear", 2, {}), ("conv2d", 4, {"padding": "same"}), ("conv_transpose1d", 3, {})],
)
def test_a_checkpoint_survives_a_mode_on_one_side_only(name, rank, options, watched, autocast):
    mp.configure(deny="torch")
    x, w = torch.randn([4] * rank, requires_grad=True), nn.Parameter(torch.randn([4] * rank) / 8)

    def gradients_by(home, scopes):
        with (
            scopes.get("forward", contextlib.nullcontext()),
            torch.autocast("cpu", enabled=autocast),
        ):
            output = checkpoint(
                lambda x: getattr(home, name)(x, w, **options).tanh(), x, use_reentrant=False
            )
        with scopes.get("backward", contextlib.nullcontext()):
            return [g.to(output.dtype) for g in torch.autograd.grad(output.sum(), (x, w))]

    assert_all_near(
        gradients_by(mp, {watched: FlopCounterMode(display=False)}), gradients_by(F, {})
    )


def test_compile_keeps_the_memory_format_and_double_backward():
    x = torch.randn(2, 4, 8, 8).contiguous(memory_format=torch.channels_last)[:, :, 1:-1, 1:-1]
    x, w = x.requires_grad_(), torch.randn(4, 4, 3, 3, requires_grad=True)

    def penalty_gradient(convolve):
        (slope,) = torch.autograd.grad(convolve(x, w).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), w)

    torch.compiler.reset()
    compiled = torch.compile(mp.conv2d, fullgraph=True, backend="eager")
    assert compiled(x, w).stride() == F.conv2d(x, w).stride()
    assert_all_near(penalty_gradient(compiled), penalty_gradient(F.conv2d))


def test_backward_uses_its_forwards_strategy(conv):
    x, w = (tensor.requires_grad_() for tensor in conv)
    with mp.execution_strategy("PROFILE"):
        profiled = mp.conv2d(x, w)
    with mp.options(force="im2col"):
        by_rule = mp.conv2d(x, w)
    with counting() as change, mp.execution_strategy("PROFILE"):
        by_rule.sum().backward()
    assert change.profiled == 0
    with counting() as change:
        profiled.sum().backward()
    assert change.profiled == 2


@pytest.mark.parametrize(
    ("force", "function", "shapes"),
    [
        (
            "im2col",
            lambda *t: mp.conv2d(*t, stride=2, padding=1),
            [(2, 2, 5, 4), (3, 2, 3, 2), (3,)],
        ),
        ("subpixel", lambda *t: mp.conv_transpose1d(*t, stride=2), [(2, 2, 4), (2, 3, 3), (3,)]),
        ("swapped", mp.linear, [(2, 3, 4), (5, 4), (5,)]),
        ("swapped", mp.addmm, [(3, 1), (3, 4), (4, 5)]),
        ("fold_broadcast", mp.matmul, [(2, 3, 4), (3, 1, 4, 2)]),
    ],
)
def test_gradcheck_to_second_order_batched_and_forward_mode(force, function, shapes):
    mp.configure(force=force)
    operands = doubles(*shapes)
    assert "_Operator" in function(*operands).grad_fn.name()
    assert torch.autograd.gradcheck(
        function, operands, check_batched_grad=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(function, operands, check_batched_grad=True)


def test_an_output_can_be_changed_in_place_and_a_changed_input_is_noticed():
    mp.configure(force="pointwise_gemm")
    x, w = doubles((1, 3, 4, 4), (2, 3, 1, 1))
    ours = torch.autograd.grad(mp.conv2d(x, w).relu_().sum(), w)
    assert_near(*ours, *torch.autograd.grad(F.conv2d(x, w).relu_().sum(), w))
    hidden = x * 1
    output = mp.conv2d(hidden, w)
    hidden.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_torchs_autograd_takes_over_where_torch_won_everything(conv, clock):
    x, w = (tensor.requires_grad_() for tensor in conv)
    mp.conv2d(x, w).sum().backward()
    assert mp.conv2d(x, w).grad_fn.name() == "ConvolutionBackward0"


@pytest.fixture
def models():
    """The same small network twice: torch's, and converted with algorithms that are not torch's."""
    mp.configure(deny="torch")
    plain = nn.Sequential(
        nn.Conv2d(4, 4, 3, padding=1), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4)
    )
    return plain, mp.convert(copy.deepcopy(plain)), torch.randn(4, 4, 4, 4, requires_grad=True)


def gradients(model, run, x):
    return torch.autograd.grad(run(x).square().sum(), [x, *model.parameters()])


def assert_all_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_even_if_the_strategy_changes_before_backward(models, reentrant):
    plain, ours, x = models
    output = checkpoint(ours, x, use_reentrant=reentrant)
    mp.configure(deny=())
    output.square().sum().backward()
    assert_all_near([x.grad, *(p.grad for p in ours.parameters())], gradients(plain, plain, x))


def test_autocast_training(models):
    plain, ours, x = models
    with torch.autocast("cpu"):
        actual, expected = gradients(ours, ours, x), gradients(plain, plain, x)
    assert {gradient.dtype for gradient in actual} == {torch.float32}
    assert_all_near([gradient.bfloat16() for gradient in actual], expected)


def test_torch_func_and_forward_mode(models):
    plain, ours, x = models
    x = x.detach()
    ours(x)

    def per_sample(model):
        def loss(parameters, sample):
            return torch.func.functional_call(model, parameters, sample[None]).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    assert_all_near(per_sample(ours).values(), per_sample(plain).values())
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        assert_near(*(forward_ad.unpack_dual(model(dual)).tangent for model in (ours, plain)))


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_torchs_operators(models, strict):
    plain, ours, x = models
    program = torch.export.export(ours, (x.detach(),), strict=strict)
    assert not any("megapick" in str(node.target) for node in program.graph.nodes)
    assert_near(program.module()(x), plain(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_compile_has_no_graph_break_and_chooses_at_run_time(models, backend, dynamic):
    plain, ours, x = models
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=backend, dynamic=dynamic)
    x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_all_near(gradients(ours, compiled, x), gradients(plain, plain, x))
    reports = mp.explain_model(gradients, ours, compiled, x).reports
    assert {"conv2d_input_grad", "conv2d_weight_grad", "matmul"} < {
        r.problem.label for r in reports
    }
    assert "torch" not in {report.chosen for report in reports}
    mp.configure(deny=())
    assert {report.chosen for report in mp.explain_model(compiled, x).reports} == {"torch"}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_compile_covers_the_whole_family_and_autocast():
    def family(home, x, w):
        line = home.conv1d(x[0, :, 0], w[:, :, 0, :2], padding="same")
        image = home.conv_transpose2d(x, w, stride=[2, 2], output_padding=1)
        return line, image, (mp if home is mp else torch).matmul(image[0, 0, 0], image)

    x, w = torch.randn(2, 4, 5, 5), torch.randn(4, 4, 3, 3)
    torch.compiler.reset()
    compiled = torch.compile(family, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        actual, expected = compiled(mp, x, w), family(F, x, w)
        assert len(mp.explain_model(compiled, mp, x, w).reports) == 3
    assert [tensor.dtype for tensor in actual] == [tensor.dtype for tensor in expected]
    assert_all_near(actual, expected)


def test_distributed_data_parallel_averages_the_same_gradients(tmp_path):
    code = """
        import copy, gc, os, torch.distributed as dist
        rank = int(os.environ["RANK"])
        torch.set_num_threads(1)
        dist.init_process_group("gloo", os.environ["MEETING"], rank=rank, world_size=2)
        torch.manual_seed(0)
        plain = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(6, 2))
        ours = torch.nn.parallel.DistributedDataParallel(mp.convert(copy.deepcopy(plain)))
        x = torch.randn(2, 2, 3, 8, 8)
        mp.configure(deny="torch")
        ours(x[rank]).square().mean().backward()
        plain(x.flatten(0, 1)).square().mean().backward()
        pairs = zip(ours.parameters(), plain.parameters())
        print(all(torch.allclose(a.grad, b.grad, atol=1e-5) for a, b in pairs))
        # The wrapper keeps gloo's threads alive, and one that outlives Python aborts the process.
        del ours, pairs
        gc.collect()
        dist.destroy_process_group()
    """
    shared = {"MEETING": (tmp_path / "meeting").as_uri(), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [start_python(code, RANK=str(rank), **shared) for rank in range(2)]
    assert [output_of(rank) for rank in ranks] == ["True", "True"]


def test_a_hook_that_gives_back_another_shape_gets_torchs_error(in_c):
    x, weight = (torch.randn(n, 16, 3, 3, requires_grad=True) for n in (2, 16))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t, lambda t: t.repeat(50, 1, 1, 1) if len(t) == 2 else t
    ):
        y = mp.conv2d(x.detach(), weight)
    with pytest.raises(RuntimeError):
        y.backward(torch.ones_like(y))
