"""The libraries' own answers on this GPU, recorded so that tests without one can replay them."""

import torch
from harness import describe_machine

from megapick.algorithms.cuda import cudnn_problem
from megapick.algorithms.cuda.cublaslt import matmul_of
from megapick.algorithms.cuda.cudnn import graph_of
from megapick.core.problem import Problem
from megapick.runtime.bindings import cublaslt
from megapick.runtime.bindings.cublaslt_constants import Capability, Knob, Reduction
from megapick.runtime.bindings.cudnn_constants import Heuristic
from megapick.runtime.bindings.cudnn_graph import Graph, Target, describe_gpu

from acceptance.checks import problems
from acceptance.common import Row, Rows, Run


def fixtures(run: Run) -> Rows:
    chosen = [problem for problem in problems(run) if problem.dtype != torch.float16]
    yield {"host": describe_machine(), "fingerprint": chosen[0].device.fingerprint()}
    if run.on_gpu:
        description = describe_gpu(torch.cuda.current_device())
        yield {"cudnn device": description}

        def answers(problem: Problem) -> Row:
            if problem.op == "matmul":
                return {"problem": problem.as_data(), **cublaslt_answers(problem)}
            return {"problem": problem.as_data(), **cudnn_answers(problem, description)}

        yield from run.steps(answers, zip(chosen))


def cudnn_answers(problem: Problem, description: str) -> dict[str, object]:
    real = graph_of(problem, fused=False)
    deviceless = Graph(cudnn_problem.describe(problem, False), Target.described(description))
    lists = {mode.name: real.suggestions(mode) for mode in Heuristic}
    traits = {
        config.engine: real.traits(config.engine) for mode in lists.values() for config in mode
    }
    return {
        "suggestions": lists,
        "notes": {engine: sorted(note.name for note in t.notes) for engine, t in traits.items()},
        "compiled at run time": [engine for engine, t in traits.items() if t.compiles_at_run_time],
        "same without a device": {
            m.name: deviceless.suggestions(m) == lists[m.name] for m in Heuristic
        },
    }


def cublaslt_answers(problem: Problem) -> dict[str, object]:
    matmul = matmul_of(problem)
    return {
        "suggestions": [
            {
                "bytes": bytes(algo).hex(),
                "workspace": nbytes,
                "workspace when checked": matmul.workspace_for(algo),
                "knobs": {knob.name: cublaslt.knob(algo, knob) for knob in Knob},
                "capabilities": {cap.name: cublaslt.capability(algo, cap) for cap in Capability},
            }
            for algo, nbytes in matmul.suggestions(16, 64 << 20, Reduction.MASK)
        ]
    }
