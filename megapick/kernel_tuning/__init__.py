"""`tune_kernel`: search the parameters of a kernel of your own, with Kernel Tuner's arguments."""

import datetime
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from megapick.core import state
from megapick.kernel_tuning import languages, strategies
from megapick.kernel_tuning.cache import Cache
from megapick.kernel_tuning.evaluation import Evaluator
from megapick.kernel_tuning.space import Config, Space, evaluate

Result = dict[str, Any]


def tune_kernel(
    kernel_name: str,
    kernel_source: str | Path | Callable[..., Any],
    problem_size: Any,
    arguments: Sequence[Any],
    tune_params: Mapping[str, Sequence[Any]],
    *,
    restrictions: Any = None,
    answer: Sequence[Any] | None = None,
    atol: float = 1e-6,
    verify: Callable[..., bool] | None = None,
    lang: str | None = None,
    device: int = 0,
    compiler: str | None = None,
    compiler_options: Sequence[str] | None = None,
    verbose: bool = False,
    grid_div_x: Any = None,
    grid_div_y: Any = None,
    grid_div_z: Any = None,
    block_size_names: Sequence[str] | None = None,
    iterations: int = 7,
    strategy: str | None = None,
    strategy_options: Mapping[str, Any] | None = None,
    cache: str | Path | None = None,
    metrics: Mapping[str, Any] | None = None,
    observers: Sequence[Any] | None = None,
    simulation_mode: bool = False,
    quiet: bool = False,
) -> tuple[list[Result], dict[str, Any]]:
    """Time a kernel in each configuration that the strategy picks: docs/reference/tune-kernel.md.

    Returns the results (parameters, ``time`` in milliseconds, metrics) of those that compiled,
    ran and were right, and a dict that describes the run and lists the failures.
    """
    started = time.perf_counter()
    space = Space(tune_params, restrictions)
    search = strategies.Search(strategy, strategy_options or {}, space)
    if type(iterations) is not int or iterations < 1:
        raise ValueError(f"iterations must be a whole number, 1 or more, not {iterations!r}")
    if simulation_mode and (cache is None or not Path(cache).exists()):
        raise ValueError(f"simulation_mode replays a cache file, and there is none at {cache!r}")
    launch = languages.Launch(problem_size, (grid_div_x, grid_div_y, grid_div_z), block_size_names)
    kernel = languages.kernel_for(
        kernel_name, kernel_source, lang, launch, device, compiler, compiler_options or ()
    )
    evaluator = Evaluator(kernel, arguments, answer, atol, verify, iterations, observers or ())
    identity = {
        "kernel_name": kernel_name,
        "kernel": kernel.identity(),
        "problem_size": launch.sizes(space.named(space.configs[0])),
        "arguments": evaluator.signature,
        "tune_params": space.names,
    }
    if not simulation_mode:
        identity["device_name"] = evaluator.device_name()
    records = Cache(cache, identity, read_only=simulation_mode)

    def measure(config: Config) -> Result:
        params = space.named(config)
        record = records.get(params)
        if record is None and simulation_mode:
            raise ValueError(f"{cache} has no result for {params}, so it cannot be replayed")
        # The record of a crash has no check, and holds under any.
        is_outdated = record and record.get("check", evaluator.check) != evaluator.check
        if record is None or (is_outdated and not simulation_mode):
            with state.optimizing_lock, records.attempting(params):
                record = records.put(params, evaluator.evaluate(params))
        result = params | {name: value for name, value in record.items() if name != "check"}
        if "reason" not in result:
            for name, metric in (metrics or {}).items():
                result[name] = evaluate(metric, result)
        if verbose and not quiet:
            print(_describe(result), file=sys.stderr)
        return result

    outcomes = search.run(measure, is_simulated=simulation_mode)
    results = [outcome for outcome in outcomes if "reason" not in outcome]
    failures = [outcome for outcome in outcomes if "reason" in outcome]
    best = min(results, key=lambda result: result["time"], default=None)
    if not quiet:
        ending = f"best: {_describe(best)}" if best else f"first: {_describe(failures[0])}"
        print(f"{kernel_name}: {len(results)} timed, {len(failures)} failed; {ending}")
    return results, {
        "device_name": records.identity["device_name"],
        "lang": kernel.language,
        "iterations": iterations,
        "best_config": best,
        "failures": failures,
        "simulation": simulation_mode,
        "total_seconds": time.perf_counter() - started,
        "timestamp": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
    }


def compile_kernel(
    kernel_name: str,
    kernel_source: str | Path | Callable[..., Any],
    problem_size: Any,
    params: Mapping[str, Any],
    *,
    lang: str | None = None,
    device: int = 0,
    compiler: str | None = None,
    compiler_options: Sequence[str] | None = None,
    grid_div_x: Any = None,
    grid_div_y: Any = None,
    grid_div_z: Any = None,
    block_size_names: Sequence[str] | None = None,
) -> Callable[..., None]:
    """Build one configuration of a kernel, as `tune_kernel` would, and return it as a function.

    The function works on its arguments in place, and checks no sizes. Pass the `params` that won,
    and wrap it for `register` to make it a candidate.
    """
    launch = languages.Launch(problem_size, (grid_div_x, grid_div_y, grid_div_z), block_size_names)
    kernel = languages.kernel_for(
        kernel_name, kernel_source, lang, launch, device, compiler, compiler_options or ()
    )
    bind = kernel.compile(dict(params))
    return lambda *arguments: bind(arguments)()


def _describe(result: Result) -> str:
    shown = {name: value for name, value in result.items() if name not in ("times", "seconds")}
    return ", ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in shown.items()
    )
