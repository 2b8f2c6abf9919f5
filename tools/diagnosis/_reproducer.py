"""Write a failing case as a script that needs only Treadle and the plugins of its pipeline."""

import base64
import pprint
import zlib
from typing import Any

import attrs

from treadle.diagnosis._diagnose import Finding
from treadle.ir import Array, format_graph
from treadle.pipeline._config import VERSION, Pipeline
from treadle.pipeline._registry import Entry
from treadle.runtime._compiling._compiler import Compiler
from treadle.runtime._compiling._tuning_file import format_winners

_SCRIPT = '''\
# {summary}
#
# Run this file. It raises while the fault is there, and prints "ok" once it is gone.

import base64
import os
import tempfile
import zlib
from pathlib import Path

import numpy as np

import treadle.testing
from treadle.ir import parse_graph

GRAPH = r"""
{graph}
"""

PIPELINE = {pipeline}

# This stands in for any tuning file. A winner applies only on the device that it names.
TUNING = r"""
{tuning}"""


def normal(seed, shape, dtype):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def stored(shape, dtype, text):
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype).reshape(shape)


INPUTS = [
{inputs}]

with tempfile.TemporaryDirectory() as folder:
    (path := Path(folder, "tuning.json")).write_text(TUNING)
    os.environ["TREADLE_TUNING"] = str(path)
    treadle.testing.verify(
        parse_graph(GRAPH),
        INPUTS,
        sizes={sizes},
        backend={backend!r},
        pipeline=PIPELINE,
        tolerance={tolerance},
    )
print("ok")
'''


def reproducer(finding: Finding, compiler: Compiler, tolerance: float) -> str:
    """The script. The pipeline must be packaged: an instance cannot be named."""
    case = finding.case
    inputs = (_array(k, array, k in finding.seeded) for k, array in enumerate(case.arrays))
    return _SCRIPT.format(
        summary="\n# ".join(finding.message.splitlines()),
        graph=format_graph(case.graph).strip().replace('"""', '""" \'"""\' r"""'),
        pipeline=pprint.pformat(_document(compiler.runner.pipeline), width=88, sort_dicts=False),
        tuning=format_winners(finding.winners),
        inputs="".join(f"    {text},\n" for text in inputs),
        sizes=case.sizes,
        backend=compiler.device.name,
        tolerance=tolerance,
    )


def _array(position: int, array: Array, seeded: bool) -> str:
    type_ = f"{array.shape}, {array.dtype.name!r}"
    if seeded:
        return f"normal({position}, {type_})"
    text = base64.b64encode(zlib.compress(array.tobytes())).decode()
    lines = "".join(f"\n        {text[k : k + 88]!r}" for k in range(0, len(text), 88))
    return f"stored({type_},{lines})"


def _document(pipeline: Pipeline) -> dict[str, Any]:
    from pydantic_core import to_jsonable_python

    def spelled(kind: str, entry: Entry) -> object:
        fields = (field for field in attrs.fields(type(entry.item)) if field.init)
        given = ((field, getattr(entry.item, field.name)) for field in fields)
        options = {f.name: to_jsonable_python(value) for f, value in given if value != f.default}
        return {kind: entry.qualified, "options": options} if options else entry.qualified

    document = {
        "version": VERSION,
        "passes": [spelled("pass", entry) for entry in pipeline.passes],
        "schedulers": [spelled("scheduler", entry) for entry in pipeline.schedulers],
    }
    return document | (
        {"device_class": pipeline.device_class.value} if pipeline.device_class else {}
    )
