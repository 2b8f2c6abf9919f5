"""Spell the host calls of an exported program as C functions with a kernel's signature."""

from treadle.ir import Failure, HostCall, Plan


def wrapper_name(number: int) -> str:
    return f"treadle_host_call_{number}"


def failure_of(node: HostCall) -> Failure:
    """What the program reports if the function does not return zero."""
    return Failure(f"the host call {node.symbol} failed", "RuntimeError")


def _host_calls(plan: Plan) -> dict[int, HostCall]:
    launches = (*plan.prepare, *plan.launches)
    return {launch.kernel: node for launch in launches if (node := plan.host_call(launch))}


def host_symbols(plan: Plan) -> list[str]:
    return sorted({str(node.symbol) for node in _host_calls(plan).values()})


def wrappers(plan: Plan) -> str:
    """Each gets the call's arrays and then the error word as buffers, and all extents as sizes."""
    parts = [f"\nint {symbol}(void* const*, const int64_t*);\n" for symbol in host_symbols(plan)]
    for number, node in _host_calls(plan).items():
        error_word = f"*(long long*)treadle_buffers[{len(node.inputs) + len(node.types)}]"
        parts.append(
            f"\nstatic void {wrapper_name(number)}(void* const* treadle_buffers,"
            " const long long* treadle_sizes, long long treadle_start, long long treadle_end) {\n"
            f"  if ({node.symbol}(treadle_buffers, (const int64_t*)treadle_sizes))\n"
            f"    {error_word} = {failure_of(node).code};\n}}\n"
        )
    return "".join(parts)
