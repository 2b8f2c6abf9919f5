import subprocess
import sys
import textwrap

PLUGIN = """
import attrs
from treadle import ops
from treadle.ir import Map, Op
from treadle.pipeline import Converter, GraphPass, hook

TREADLE_API = 1

@attrs.frozen
class Scale(GraphPass):
    name = "{name}"

    def rewrite(self, node):
        return ops.elementwise(Op.MUL, node.output(), {factor}) if isinstance(node, Map) else None

@hook
def treadle_passes():
    return [Scale]

@hook
def treadle_converters():
    return [Converter("numpy", "exp2", lambda trace, x: ops.elementwise(Op.POW, 2, trace.value(x)))]
"""


def run(code):
    prelude = """
        import numpy as np, treadle
        def negate(*passes):
            pipeline = {"insert": [{"pass": name, "after": "simplify"} for name in passes]}
            try:
                print(treadle.jit(np.negative, pipeline=pipeline)(np.float32(1)))
            except treadle.TreadleError as error:
                print(error)
    """
    script = textwrap.dedent(prelude) + code
    return subprocess.run(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_an_installed_pass_runs_only_when_named_and_its_edits_are_seen(site):
    site("stranger", PLUGIN.format(name="scale", factor=3))
    assert run("negate(); negate('scale'); print(treadle.jit(np.exp2)(np.float32(3)))").split() == [
        "-1.0",
        "-3.0",
        "8.0",
    ]
    site("stranger", PLUGIN.format(name="scale", factor=5))
    assert run("negate('scale')").split() == ["-5.0"]


def test_a_clash_names_both_owners_and_spares_the_default_pipeline(site):
    site("stranger", PLUGIN.format(name="fuse", factor=3))
    default, clash, qualified = run(
        "negate(); negate('fuse'); negate('stranger/fuse')"
    ).splitlines()
    assert (default, qualified) == ("-1.0", "-3.0")
    assert "'stranger/fuse' or 'treadle/fuse'" in clash


def test_broken_plugins_are_reported_and_harm_nobody_else(site):
    source = PLUGIN.format(name="scale", factor=3)
    site("crashes", "import absent_module")
    site("misspelt", source.replace("treadle_passes", "treadle_pases"))
    site("future", source.replace("TREADLE_API = 1", "TREADLE_API = 2"))
    default, message = run("negate(); negate('scale')").split("\n", 1)
    assert default == "-1.0"
    for cause in ("absent_module", "Did you mean 'treadle_passes'", "TREADLE_API = 1, not 2"):
        assert cause in message


def test_listing_the_plugins_loads_nothing_heavy():
    code = """
import sys
from treadle.cli import main
main(["plugins"], standalone_mode=False)
print({"onnx", "pyopencl", "cupy", "torch", "pydantic"} & set(sys.modules))
"""
    assert run(code).splitlines()[-1] == "set()"
