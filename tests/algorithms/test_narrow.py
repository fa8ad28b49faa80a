"""Narrow layers by libraries and under the verifier, and products of integers."""

import narrow_cases
import pytest
import torch
from hypothesis import assume, given, settings
from support import setting
from torch import nn

import megapick as mp
from megapick.core import state
from megapick.core.algorithm import Rewrite
from megapick.runtime import prepared, registry
from megapick.selection import by_rule, candidates
from megapick.tuning.known_answer import KnownAnswer


def trial_of(name, problem):
    source = state.process.sources[None, name]
    part = source.supported_part(problem)
    assume(source.supports(part))
    if isinstance(source, Rewrite):
        return registry.new_trial(part, source, candidates.torch_trial(source.subproblem(part)))
    algorithm = (
        source if name in narrow_cases.LIBRARIES else next(iter(source.algorithms(part)), None)
    )
    assume(algorithm)
    return registry.new_trial(part, algorithm)


@pytest.mark.parametrize("name", narrow_cases.LIBRARIES)
def test_a_library_agrees_with_float64(name):
    if name == "onednn_int8" and not torch.cpu.get_capabilities().get("avx512_vnni"):
        pytest.skip("needs VNNI")

    @settings(max_examples=settings().max_examples // 2)
    @given(narrow_cases.layers(name))
    def check(case):
        case.check(prepared.build(case.problem, trial_of(name, case.problem).plan)(*case.operands))

    check()


@pytest.mark.parametrize("name", [*narrow_cases.KERNELS, "torch"])
def test_the_verifier_passes_what_is_right_and_refuses_a_wrong_scale(name):
    @settings(max_examples=settings().max_examples // 4)
    @given(narrow_cases.layers(name))
    def check(case):
        problem, trial = case.problem, trial_of(name, case.problem)
        assert by_rule.verified(problem, trial).is_verified
        assume(problem.output.numel > 64 and not (problem.activation or problem.is_conv))
        answer = KnownAnswer(problem)
        operands = [one.clone() for one in answer.operands]
        operands[2][: problem.weight.shape[0]] *= 2
        assert answer.compare(prepared.build(problem, trial.plan)(*operands), False).complaint

    check()


def random_bytes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


@pytest.mark.parametrize("has_onednn", [True, False])
@pytest.mark.parametrize("is_transposed", [True, False])
def test_products_of_bytes_are_exact_and_leave_torchs_loop(has_onednn, is_transposed):
    left, right = random_bytes(2, 96, 200), random_bytes(200, 130)
    left[0], right[:, 0] = -128, -128  # where a sum of two products would saturate
    right = right.t().contiguous().t() if is_transposed else right
    exact = left.long() @ right.long()
    with setting(torch.backends.mkldnn, "enabled", has_onednn):
        assert mp.explain(mp.matmul, left, right).chosen != "torch"
        assert torch.equal(mp.matmul(left, right), exact.to(torch.int8))
        with mp.routing():
            sums = torch._int_mm(left[0], right)
            with pytest.raises(RuntimeError):
                torch._int_mm(left[0].float(), right)
    assert sums.dtype == torch.int32
    assert torch.equal(sums, exact[0])


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
def test_quantize_dynamic_finds_converted_layers():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3)).eval(), torch.randn(4, 8)
    expected = torch.ao.quantization.quantize_dynamic(model)
    actual = torch.ao.quantization.quantize_dynamic(mp.convert(model), {nn.Linear})
    assert list(map(type, actual)) == list(map(type, expected))
    assert torch.equal(actual(x), expected(x))
    assert type("Own", (mp.Linear,), {}) not in {nn.Linear}
