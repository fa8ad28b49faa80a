"""The Triton GEMM without a GPU: run by the interpreter, and compiled for an H100."""

import pytest
import torch
from support import run_python

import megapick as mp
from megapick.algorithms.cuda.triton_gemm import TritonGemm
from megapick.runtime import registry

pytestmark = pytest.mark.cudnn


def test_the_interpreter_agrees_with_float64():
    # Not bfloat16, which the interpreter gets wrong.
    code = """
        import pytest
        from stand_in import StandInGpu
        from support import assert_near
        StandInGpu().install(pytest.MonkeyPatch())
        mp.configure(force="triton", op_compile=True)
        for dtype in (torch.float32, torch.float16):
            x, w, b = (torch.randn(s).to(dtype) for s in [(3, 2, 1100), (70, 1100), (70,)])
            sliced = (x[:, 0, :33], w.T[:40, 1:34], None)
            for operands in [(x, w, b), sliced, (w[:, :50].T, w[:9, :70], b[:9])]:
                print(mp.explain(mp.linear, *operands).chosen)
                expected = F.linear(*(t if t is None else t.double() for t in operands))
                assert_near(mp.linear(*operands), expected)
    """
    names = run_python(code, TRITON_INTERPRET="1").split()
    assert len(names) == 6
    assert all(name.startswith("triton:") for name in names)
    assert "split1_" in names[1]
    assert "split1_" not in names[0]


@pytest.mark.parametrize(("rows", "instruction"), [(16, "mma"), (512, "wgmma")])
def test_it_compiles_for_sm_90(gpu, rows, instruction, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    import triton
    from triton.backends.compiler import GPUTarget

    from megapick.algorithms.cuda.triton_kernels import gemm

    registry.add(TritonGemm())
    operands = [torch.empty(s, dtype=torch.bfloat16) for s in [(rows, 4096), (1024, 4096), (1024,)]]
    problem = mp.explain(mp.linear, *operands).problem
    (kernel,) = TritonGemm().algorithms(problem)
    constants = kernel.constants(problem)
    pointers = dict.fromkeys(("left", "right", "bias"), "*bf16") | {"output": "*fp32"}
    source = triton.compiler.ASTSource(
        gemm, pointers | dict.fromkeys(constants, "constexpr"), constants
    )
    options = {"num_warps": kernel.knobs["warps"], "num_stages": kernel.knobs["stages"]}
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    assert instruction in compiled.asm["ptx"]
    assert compiled.metadata.shared <= 227 << 10
    assert len({near.name for near in TritonGemm().neighbours(problem, kernel.step)}) > 6
