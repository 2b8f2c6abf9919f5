import importlib.metadata
import json
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from click.testing import CliRunner
from encoder import encoder

import treadle
from treadle.cli import main
from treadle.pipeline._config import load_pipeline
from treadle.pipeline._registry import _FIRST_NAMES, Registry, registry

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
    return [Converter("numpy", "exp2", lambda trace, x: ops.elementwise(Op.POW, 3, trace.value(x)))]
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


@pytest.mark.slow
def test_an_installed_pass_runs_only_when_named_and_its_edits_are_seen(site):
    site("stranger", PLUGIN.format(name="scale", factor=3))
    assert run("negate(); negate('scale'); print(treadle.jit(np.exp2)(np.float32(3)))").split() == [
        "-1.0",
        "-3.0",
        "27.0",  # its converter replaces the built-in one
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


def test_a_plugin_keeps_its_name_when_a_later_release_takes_it_too(site, monkeypatch):
    def owners(**pipeline):
        return [e.owner for e in load_pipeline(pipeline).passes if e.name == "fold-views"]

    monkeypatch.setitem(_FIRST_NAMES, "pass", {*_FIRST_NAMES["pass"]} - {"fold-views"})
    site("stranger", PLUGIN.format(name="scale", factor=3))
    assert owners(remove=["fold-views"]) == []  # with no rival, the bare name is the built-in's
    site("rival", PLUGIN.format(name="fold-views", factor=3))
    insert = [{"pass": "fold-views", "after": "simplify"}]
    assert owners(insert=insert, options={"fold-views": {}}) == ["treadle", "rival"]
    assert owners(insert=insert, remove=["fold-views"]) == ["treadle"]
    assert owners(insert=insert, remove=["treadle/fold-views"]) == ["rival"]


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


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("TREADLE_API = 1", "raise SystemExit(3)", "SystemExit: 3"),
        ("@hook\ndef treadle_passes", "def treadle_passes", "treadle_passes lacks the decorator"),
        ("return [Scale]", "[Scale]", "treadle_passes must return a list"),
        ("return [Scale]", "return Scale", "treadle_passes must return a list"),
        ("[Scale]", "[Scale()]", "the class Scale, not an instance"),
        ("[Scale]", "[Scale, Scale]", "more than one pass named 'scale'"),
        ("treadle_passes", "treadle_schedulers", "Scale must derive from Scheduler"),
        ('name = "scale"', 'name: str = "scale"', "Scale needs a class variable 'name'"),
        ('name = "scale"', 'name = "scale"\n    after: tuple = ()', "Scale.after must be a class"),
    ],
)
def test_a_slip_in_a_plugin_is_told_its_cause(site, old, new, cause):
    site("stranger", PLUGIN.format(name="scale", factor=3).replace(old, new))
    assert cause in registry().broken["stranger/plugin"]
    assert not any(e.owner == "stranger" for found in registry().entries.values() for e in found)


MEDDLER = """
from treadle.pipeline import Importer, hook
from treadle.runtime import Backend

TREADLE_API = 1

class Cpu(Backend):
    name = "cpu"

class Anything(Importer):
    name = "anything"

@hook
def treadle_backends():
    return [Cpu()]

@hook
def treadle_importers():
    return [Anything()]
"""


def test_a_broken_backend_or_importer_harms_only_those_who_need_it(site):
    site("a_meddler", MEDDLER)
    assert treadle.jit(np.negative)(np.float32(1)) == -1
    assert "cpu" in [device.name for device in treadle.devices()]
    assert treadle.load(encoder()).outputs
    with pytest.raises(treadle.BackendError, match="'cpu' from a_meddler failed: NotImplemented"):
        treadle.jit(np.negative, backend="A-Meddler/cpu")(np.float32(1))
    with pytest.raises(treadle.ModelError, match="a_meddler/anything failed"):
        treadle.load(object())


def test_a_broken_importer_does_not_stop_opt(site, tmp_path):
    site("a_meddler", MEDDLER)
    (tmp_path / "graph.txt").write_text("graph(%x: float32(2)) { return %x }")
    result = CliRunner().invoke(main, ["opt", str(tmp_path / "graph.txt")], catch_exceptions=False)
    assert "return %0" in result.stdout


@pytest.mark.slow
def test_an_edit_to_a_helper_or_during_a_run_is_never_stale(site, tmp_path):
    helper = tmp_path / "factors.py"
    helper.write_text("FACTOR = 3")
    site("stranger", "from factors import FACTOR\n" + PLUGIN.format(name="scale", factor="FACTOR"))
    assert run("negate('scale')").split() == ["-3.0"]
    helper.write_text("FACTOR = 5")
    late = f"negate(); open({str(helper)!r}, 'w').write('FACTOR = 7'); negate('scale')"
    assert run(late).split() == ["-1.0", "-5.0"]
    assert run("negate('scale')").split() == ["-7.0"]


def test_the_order_does_not_depend_on_how_plugins_are_found(site):
    for name in ("zebra", "ant"):
        site(name, PLUGIN.format(name="scale", factor=3))
    points = list(importlib.metadata.entry_points(group="treadle"))
    forward, backward = (
        [e.qualified for e in Registry(p).entries["pass"]] for p in (points, points[::-1])
    )
    assert forward == backward
    assert (forward[0], forward[-1]) == ("ant/scale", "zebra/scale")


def test_a_plugins_converters_pickle_and_its_pass_borrows_no_summary(site):
    site("stranger", PLUGIN.format(name="scale", factor=3))
    convert = registry().converters("numpy")["exp2"]
    assert pickle.loads(pickle.dumps(convert)) is convert
    passes = json.loads(CliRunner().invoke(main, ["plugins", "--json"]).stdout)["pass"]
    assert [found["summary"] for found in passes if found["name"] == "scale"] == [""]
