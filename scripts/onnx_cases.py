"""Run the node cases of the installed onnx package, count them, and update docs/onnx.md.

The docs change only after a run of all cases on `cpu` or `reference`. Any wrong value or crash
fails the run.
"""

import argparse
import collections
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import treadle
from treadle.plugins.onnx import backend

DOCS = Path(__file__).resolve().parent.parent / "docs" / "onnx.md"
HEADING = "### Results\n"


def node_cases() -> list[TestCase]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        return sorted(collect_testcases(), key=lambda case: case.name)


def _arrays(items: Sequence[Any]) -> list[Any]:
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in items]


def _mismatch(case: TestCase, expected: Sequence[Any], got: Sequence[Any]) -> str:
    def compare(expected: Sequence[Any], got: Sequence[Any]) -> None:
        """ONNX's runner compares the items of a sequence row by row, and so fails on a scalar."""
        np.testing.assert_equal(len(got), len(expected))
        for want, found in zip(expected, got, strict=True):
            if isinstance(want, list) and isinstance(found, list):
                compare(want, found)
            else:
                Runner.assert_similar_outputs([want], [found], case.rtol, case.atol)

    try:
        compare(expected, got)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def _rounded_once(model: onnx.ModelProto, inputs: Sequence[Any]) -> list[Any]:
    """The outputs if ONNX's evaluator runs each node in float64, and rounds only its results."""
    graph, opsets = model.graph, {entry.domain: entry.version for entry in model.opset_import}
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values.update(zip((info.name for info in graph.input), inputs, strict=False))
    for node in graph.node:
        evaluator = ReferenceEvaluator(node, opsets=opsets)
        given = {name: values[name] for name in node.input if name}
        wide = {k: x.astype(np.float64) if x.dtype.kind == "f" else x for k, x in given.items()}
        results = zip(
            node.output, evaluator.run(None, given), evaluator.run(None, wide), strict=False
        )
        values.update((name, exact.astype(plain.dtype)) for name, plain, exact in results)
    return [values[info.name] for info in graph.output]


def _is_random(case: TestCase, inputs: Sequence[Any]) -> bool:
    """A Dropout is, if it is in training mode and its ratio is not zero."""
    ops = {node.op_type for node in case.model.graph.node}
    if ops == {"Dropout"}:
        return len(inputs) == 3 and bool(inputs[1]) and bool(inputs[2])
    return any(op.startswith(("Random", "Bernoulli", "Multinomial")) for op in ops)


def outcome(case: TestCase, **options: Any) -> tuple[str, str]:
    """`passed`, `refused`, `rounding`, `random`, `wrong` or `crashed`, and the reason.

    `rounding` means that correctly rounded nodes miss the expected outputs too, and give Treadle's.
    `random` means that they are one draw of NumPy's generator, so only their types can be compared.
    """
    for data_set in case.data_sets:
        inputs, expected = map(_arrays, data_set)
        try:
            got = backend.run_model(case.model, inputs, **options)
        except treadle.UnsupportedError as error:
            return "refused", str(error)
        except Exception as error:
            return "crashed", f"{type(error).__name__}: {error}"
        reason = _mismatch(case, expected, got)
        if _is_random(case, inputs):  # even if this draw happens to be the same
            types = [[(x.shape, x.dtype) for x in side] for side in (expected, got)]
            return "random" if types[0] == types[1] else "wrong", reason
        if reason:
            try:
                ideal = _rounded_once(case.model, inputs)
            except Exception:  # the evaluator cannot run every node alone
                return "wrong", reason
            excused = _mismatch(case, expected, ideal) and not _mismatch(case, ideal, got)
            return "rounding" if excused else "wrong", reason
    return "passed", ""


def ops_by_case(cases: Sequence[TestCase]) -> dict[str, str]:
    """The op that each case is about. An expanded case counts for the op that it expands."""
    ops = {case.name: case.model.graph.node[-1].op_type for case in cases}
    return {name: ops.get(name.partition("_expanded")[0], op) for name, op in ops.items()}


def _summary(ops: dict[str, str], outcomes: dict[str, str], backend_name: str) -> str:
    counts = collections.Counter(outcomes.values())
    rounded = collections.Counter(ops[name] for name in ops if outcomes[name] == "rounding")
    listed = ", ".join(f"{op} {count}" for op, count in sorted(rounded.items()))
    return (
        f"Of {len(ops)} node cases of onnx {onnx.__version__} on `{backend_name}`,"
        f" {counts['passed']} pass ({counts['passed'] / len(ops):.1%}).\n"
        f"Refused by name: {counts['refused']}."
        f" Rounding: {counts['rounding']}{f' ({listed})' if listed else ''}."
        f" Random: {counts['random']}. Wrong: {counts['wrong']}. Crashed: {counts['crashed']}."
    )


def _table(ops: dict[str, str], outcomes: dict[str, str]) -> str:
    totals = collections.Counter(ops.values())
    passes = collections.Counter(op for name, op in ops.items() if outcomes[name] == "passed")
    rows = {
        "All": [op for op in totals if passes[op] == totals[op]],
        "Some": [op for op in totals if 0 < passes[op] < totals[op]],
        "None": [op for op in totals if not passes[op]],
    }
    lines = ["| Cases that pass | Ops (passed/cases) |", "|---|---|"]
    for label, row in rows.items():
        listed = ", ".join(f"{op} ({passes[op]}/{totals[op]})" for op in sorted(row))
        lines.append(f"| {label} | {listed} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the names that match")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--verbose", action="store_true", help="say why each case did not pass")
    arguments = parser.parse_args()
    cases = [case for case in node_cases() if re.search(arguments.pattern, case.name)]
    if not cases:
        parser.error(f"no case matches {arguments.pattern!r}")
    outcomes = {}
    for case in cases:
        kind, reason = outcome(case, backend=arguments.backend)
        outcomes[case.name] = kind
        if kind in ("wrong", "crashed") or (reason and arguments.verbose):
            print(f"{case.name}: {kind}: {reason[:300]}", flush=True)
    ops = ops_by_case(cases)
    print(summary := _summary(ops, outcomes, arguments.backend))
    if arguments.backend in ("cpu", "reference") and not arguments.pattern:
        manual = DOCS.read_text().partition(HEADING)[0]
        DOCS.write_text(f"{manual}{HEADING}\n{summary}\n\n{_table(ops, outcomes)}\n")
    return 1 if {"wrong", "crashed"} & set(outcomes.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
