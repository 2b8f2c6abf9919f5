"""A program is compiled again when anything that its plugin imports or reads has changed."""

import importlib
import os
import subprocess
import sys
import types

import numpy as np
import pytest

import treadle
from treadle.explain._misses import cache_state
from treadle.pipeline import _dependencies, _sources
from treadle.pipeline._registry import registry
from treadle.runtime._compiling import _store
from treadle.tuning import _cluster

PLUGIN = """
import attrs
from treadle import ops
from treadle.ir import Op
from treadle.pipeline import GraphPass, hook
{top}
TREADLE_API = 1

@attrs.frozen
class Scale(GraphPass):
    name = "scale"

    def rewrite(self, node):
        if getattr(node, "op", None) is Op.NEG:
            {inside}
            factor = ops.constant(float({factor}), node.types[0].dtype)
            return ops.elementwise(Op.MUL, node.operands[0], factor)

@hook
def treadle_passes():
    return [Scale]
"""
PIPELINE = {"insert": [{"pass": "scale", "before": "simplify"}]}
X = np.float32(1)


class Machine:
    """A folder on the path, with what a new process would make of it."""

    def __init__(self, site, folder):
        self._site, self._folder = site, folder

    def write(self, name, text):
        (path := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (0, 0))  # as if it were written before the process began

    def plugin(self, top="", inside="", factor="dep.FACTOR"):
        self._site("stranger", PLUGIN.format(top=top, inside=inside, factor=factor))
        os.utime(self._folder / "stranger.py", (0, 0))

    def release(self, name, version, *files, requires=""):
        for old in self._folder.glob(f"{name}-*.dist-info"):
            old.rename(self._folder / f"{name}-{version}.dist-info")
        info = f"{name}-{version}.dist-info"
        self.write(f"{info}/METADATA", f"Name: {name}\nVersion: {version}\n{requires}")
        self.write(f"{info}/RECORD", "".join(f"{file},,\n" for file in files))

    def restart(self):
        for name in [n for n in sys.modules if n.startswith(("stranger", "dep"))]:
            if str(self._folder) in str(sys.modules[name]):
                del sys.modules[name]
        importlib.invalidate_caches()
        importlib.metadata.MetadataPathFinder().invalidate_caches()
        _store._loaded.clear()
        for memo in (registry, _sources._digest_tree, _dependencies._read_once):
            memo.cache_clear()
        _dependencies._records.cache_clear()

    def state(self):
        self.restart()
        function = treadle.jit(np.negative, pipeline=PIPELINE)
        return cache_state(function._compiler().key(function._request((X,), {}).graph))

    def differences(self):
        return {found.part: found.detail for found in self.state().differences}

    def run(self):
        self.restart()
        return treadle.jit(np.negative, pipeline=PIPELINE)(X)


@pytest.fixture
def machine(site, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield (machine := Machine(site, tmp_path))
    machine.restart()


def test_a_cluster_compares_the_modules_that_ship_with_a_plugin(machine):
    def sources():
        machine.restart()
        pipeline = treadle.jit(np.negative, pipeline=PIPELINE)._compiler().runner.pipeline
        return _cluster._sources(types.SimpleNamespace(pipeline=pipeline))

    machine.plugin("import dep, dep_library")
    machine.write("dep.py", "FACTOR = 2.0")
    machine.write("dep_library.py", "")
    machine.release("the_library", "2.0", "dep_library.py")
    first = sources()
    machine.write("dep_library.py", "BUILT_FOR = 'another machine'")
    assert sources() == first
    machine.write("dep.py", "FACTOR = 3.0")
    assert sources() not in (first, None)


def test_an_upgrade_of_a_dependency_is_seen_and_explained(machine):
    machine.plugin("import dep")
    machine.write("dep.py", "FACTOR = 2.0")
    machine.release("the_dep", "2.0", "dep.py")
    assert machine.run() == 2
    machine.write("unrelated.py", "")
    machine.release("unrelated", "1.0", "unrelated.py")
    assert machine.state().status == "hit"
    machine.write("dep.py", "FACTOR = 3.0")
    machine.release("the_dep", "3.0", "dep.py")
    detail = "'dep', which a plugin imports, was the_dep 2.0, now the_dep 3.0"
    assert machine.differences() == {"dependency": detail}
    assert machine.run() == 3


@pytest.mark.parametrize(
    ("top", "inside", "middle"),
    [
        ("", "import dep", ""),
        ("import os as system, \\\n  dep", "", ""),
        ("import importlib", "dep = importlib.import_module('dep')", ""),
        ("if True: import dep_middle as dep", "", "from dep import FACTOR"),
        ("import dep_middle", "dep = dep_middle.load()", "def load():\n import dep\n return dep"),
    ],
)
def test_an_edit_with_no_new_version_is_seen_however_the_module_is_reached(
    machine, top, inside, middle
):
    machine.plugin(top, inside)
    machine.write("dep_middle.py", middle)
    machine.write("dep/__init__.py", "from .inner import FACTOR")
    machine.write("dep/inner.py", "FACTOR = 2.0")
    assert machine.run() == 2
    assert machine.state().status == "hit"
    machine.write("dep/inner.py", "FACTOR = 3.0")
    assert machine.differences() == {"dependency": "'dep', which a plugin imports, has changed"}
    assert machine.run() == 3


def test_a_large_distribution_is_followed_through_its_requirements(machine, monkeypatch):
    monkeypatch.setattr(_dependencies, "_MOST_SOURCE_BYTES", 0)
    machine.plugin("import dep")
    machine.write("dep.py", "from dep_base import FACTOR")
    machine.release("dep", "1", "dep.py", requires="Requires-Dist: The.Base>=1")
    machine.release("the_base", "1", "dep_base.py")
    for factor in (2, 30):
        machine.write("dep_base.py", f"FACTOR = {factor}")
        assert machine.run() == factor


def test_an_import_by_a_computed_name_follows_every_release(machine):
    machine.plugin("dep = __import__('de' + 'p')")
    for factor in (2, 3):
        machine.write("dep.py", f"FACTOR = {factor}")
        machine.release("dep", factor, "dep.py")
        assert machine.run() == factor


def test_an_optional_dependency_that_arrives_is_seen(machine):
    machine.plugin("try: from dep import F\nexcept ImportError: F = 2", factor="F")
    assert machine.run() == 2
    machine.write("dep.py", "F = 3")
    assert machine.run() == 3


def test_a_packages_data_is_covered(machine):
    machine.plugin("import dep, pkgutil", factor="pkgutil.get_data('dep', 'factor.txt')")
    machine.write("dep/__init__.py", "")
    for factor in (2, 3):
        machine.write("dep/factor.txt", str(factor))
        assert machine.run() == factor


@pytest.mark.parametrize("name", ["NAME", "f'MY_{\"factor\".upper()}'"])
def test_a_variable_that_a_plugin_reads_is_covered(machine, monkeypatch, name):
    top = "import os\nNAME = 'MY_FACTOR'" if name == "NAME" else "import os"
    machine.plugin(top, factor=f"os.environ.get({name}, 2)")
    assert machine.run() == 2
    monkeypatch.setenv("ANOTHER_FACTOR", "5")
    assert machine.state().status == "hit"
    monkeypatch.setenv("MY_FACTOR", "3")
    assert machine.differences() == {
        "environment": "MY_FACTOR, which a plugin may read, has changed"
    }
    assert machine.run() == 3


def test_a_module_that_changes_before_its_late_import_is_not_stored_under_the_old_key(
    machine, tmp_path
):
    machine.plugin(inside="import dep")
    machine.write("dep.py", "FACTOR = 2")
    assert machine.state().status == "miss"
    (tmp_path / "dep.py").write_text("FACTOR = 3")
    assert treadle.jit(np.negative, pipeline=PIPELINE)(X) == 3
    assert "'dep', which a plugin uses, was changed" in machine.state().reason
    machine.write("dep.py", "FACTOR = 2")
    assert machine.run() == 2


def test_built_in_plugins_look_for_no_dependencies(cache, monkeypatch):
    monkeypatch.delattr(_dependencies, "_locate")
    assert treadle.jit(np.negative).lower(X).key


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says when a process began")
def test_an_upgrade_between_two_imports_spoils_nothing_for_the_next_process(machine, tmp_path):
    def run(prelude):
        call = f"treadle.jit(np.negative, pipeline={PIPELINE})(np.float32(1))"
        script = f"{prelude}\nimport numpy as np, treadle\nprint({call})"
        return float(subprocess.check_output([sys.executable, "-c", script]))

    machine.plugin("import dep")
    machine.write("dep.py", "FACTOR = 2")
    upgrade = f"import dep, numpy; open({str(tmp_path / 'dep.py')!r}, 'w').write('FACTOR = 3')"
    assert [run(upgrade), run("")] == [2, 3]
