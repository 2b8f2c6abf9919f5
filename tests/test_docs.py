"""The manual's links lead somewhere, and its examples run and print what it says they do."""

import functools
import linecache
import os
import pkgutil
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import attrs
import numpy as np
import onnx
import pytest
from encoder import Builder
from manual import PAGES, ROOT, blocks, prose

from treadle.cli import main
from treadle.pipeline._config import load_pipeline
from treadle.pipeline._hooks import GROUP
from treadle.plugins.cpu import _backend as cpu

# Commands, and first lines of other blocks, that are not run here. Each has the reason, the file
# that runs it or its like instead, and the words by which it does.
INSTALLS, TORCH = "it installs packages", "it needs torch"
ELSEWHERE = {
    "python3 scripts/start.py example": (INSTALLS, ".ci/run", "python3 scripts/start.py example"),
    "python3 scripts/start.py test": ("it runs this test", ".ci/run", "scripts/start.py test"),
    "python3 scripts/start.py bench": (
        "it takes 15 minutes and 2 GB, so only its parts are tested, on small workloads",
        "tests/test_benchmark.py",
        "bench.measure(case",
    ),
    "apt-get install oclgrind": (INSTALLS, ".ci/run", "apt-get install -y -qq g++ oclgrind"),
    "tox -e lint,types,imports": (INSTALLS, "tox.ini", "[testenv:imports]"),
    "tox -e oclgrind": (INSTALLS, ".ci/run", "-e oclgrind"),
    "pip install '.[torch]'": (INSTALLS, "tox.ini", "extras = torch"),
    "pip install '.[cluster]'": (INSTALLS, "tox.ini", "cpu: cluster"),
    "python -m pip install -e './my-pass[test]'": (INSTALLS, "tox.ini", "--no-index ./my-pass"),
    "python -m pytest my-pass": (INSTALLS, "tox.ini", "my-pass {tox_root}/examples"),
    "treadle tune model.onnx --shape input_ids=1,128 --cluster tcp://scheduler:8786": (
        "it needs a cluster",
        "tests/tuning/test_tune.py",
        "--cluster {cluster.scheduler_address}",
    ),
    "import torch": (TORCH, "tests/torch/test_manual.py", 'startswith("import torch")'),
    "import torch, treadle": (TORCH, "tests/torch/test_manual.py", 'startswith("import torch")'),
    "UserWarning: Treadle cannot compile these ops, so torch runs them between compiled parts:": (
        TORCH,
        "tests/torch/test_backend.py",
        r"aten\.igamma.*aten\.special_airy_ai",
    ),
    "cuda-emu stopped early_exit: divergent barrier in block 0: thread 0 reached the barrier"
    " on line 3,": (
        "the checker lets no such kernel reach the emulator",
        "tests/backends/test_cuda_emulator.py",
        "0 reached the barrier on line 3.*40 reached the end",
    ),
}
# The pages whose Python the everyday run has time for, and those that need another backend.
EVERYDAY = """
    README.md architecture.md custom-ops.md ir-text.md numpy.md onnx.md pipelines.md schedules.md
    testing.md types.md
""".split()
BACKENDS = {"arrays.md": "opencl", "models.md": "opencl", "backends.md": "cuda"}


def commands(text):
    lines = text.replace("\\\n", "").splitlines()
    return [command for line in lines if (command := re.sub(r"(^|\s+)#.*", "", line))]


def first_line(block):
    return block.text.partition("\n")[0]


def shell_steps(page):
    """Its commands, and the C files that they build."""
    steps = []
    for language, text in blocks(page):
        if language == "sh":
            steps += [("sh", command) for command in commands(text) if command not in ELSEWHERE]
        elif language == "c":
            steps.append((language, text))
    return steps


def python_steps(page):
    """Its other code. That of the tutorial is excerpts, which its own test checks."""
    skipped = ("sh", "c", "diagram")
    others = [b for b in blocks(page) if b.language not in skipped and page != "tutorial.md"]
    return [block for block in others if first_line(block) not in ELSEWHERE]


def embedding(output, *inputs):
    """In place of the reader's model. The output has 4 numbers for each token."""
    b = Builder(14)
    tokens = [b.input(name, ["batch", "length"], np.int64) for name in inputs]
    table = np.random.default_rng(0).standard_normal((8000, 4), np.float32)
    rows = b.Gather(table, functools.reduce(b.Add, tokens))
    return b, rows, b.Softmax(rows, output=output)


def decoder():
    b, rows, logits = embedding("logits", "input_ids")
    heads = b.Unsqueeze(b.Transpose(rows, perm=[0, 2, 1]), np.int64([3]))
    past, keys = b.input("past", ["batch", 4, "past", 16]), b.Mul(heads, np.ones(16, np.float32))
    return b.model(logits, b.Concat(past, keys, axis=2, output="present"))


@pytest.fixture
def folder(page, tmp_path, monkeypatch):
    """The reader's folder, with the files that the page expects. The model has MiniLM's inputs."""
    monkeypatch.chdir(tmp_path)
    b, _, states = embedding("last_hidden_state", "input_ids", "attention_mask", "token_type_ids")
    onnx.save(b.model(states), "model.onnx")
    onnx.save(decoder(), "decoder.onnx")
    np.save("ids.npy", np.int64([[101, 7592, 102]]))
    Path("mine.yaml").write_text("version: 1\nremove: [fold-views]\n")
    Path("net.py").write_text("def block(x):\n    return x - x.mean(-1, keepdims=True)\n")
    return tmp_path


def python_case(page):
    backend = BACKENDS.get(page, "cpu")
    marks = [pytest.mark.backend(backend), *[pytest.mark.slow] * (page not in EVERYDAY)]
    return pytest.param(page, marks=marks, id=page + "-emu" * (backend == "cuda"))


@pytest.mark.parametrize("page", [python_case(page) for page in PAGES if python_steps(page)])
def test_the_examples_run(page, folder, capsys, monkeypatch):
    if page == "architecture.md":  # it shows the code for AVX2, whatever this processor has
        native = cpu.target_traits
        monkeypatch.setattr(
            cpu, "target_traits", lambda c: attrs.evolve(native(c), vector_bytes=32)
        )
    names = {"__name__": "__main__"}
    for language, text in python_steps(page):
        if language == "python":
            name = f"<example {len(linecache.cache)}>"  # with source, as in a notebook
            linecache.cache[name] = 0, None, text.splitlines(keepends=True), name
            exec(compile(text, name, "exec"), names)
        elif language == "yaml":
            (folder / "pipeline.yaml").write_text(text)
            assert load_pipeline("pipeline.yaml") != load_pipeline("default")
        elif language == "toml":
            assert tomllib.loads(text)["project"]["entry-points"][GROUP]
        elif language == "json":
            assert text in [path.read_text() for path in folder.glob("*.json")]
        else:
            assert language in ("", "text"), f"nothing checks a block of {language}"
            assert text in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if shell_steps(page)])
def test_the_commands_run(page, folder, site, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("XDG_DATA_HOME", str(folder / "data"))  # for the default tuning file
    monkeypatch.delenv("TREADLE_TUNING", raising=False)
    for language, text in shell_steps(page):
        if language == "c":
            (folder / "main.c").write_text(text)
            continue
        hurried = f"{text} --budget 1" if text.startswith("treadle tune") else text
        subprocess.run(["bash", "-o", "pipefail", "-c", hurried], check=True)
        for module in folder.glob("my-pass/src/*/__init__.py"):  # in place of pip
            site(module.parent.name, module.read_text())


def test_what_is_not_run_here_is_run_elsewhere():
    found = [block for page in PAGES for block in blocks(page)]
    lines = {line for b in found for line in commands(b.text)} | set(map(first_line, found))
    for line, (_, file, words) in ELSEWHERE.items():
        assert line in lines
        assert words in (ROOT / file).read_text(), line


@pytest.mark.parametrize("page", PAGES)
def test_no_block_of_code_escapes_notice(page):
    indented = r"\n\n(?: {4}|\t)\S.*"
    assert re.findall(rf"```|~~~|<pre|{indented}", prose(page)) == []


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    text = prose(page)
    unquoted = re.sub(r"`[^`]*`", "", text)
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", unquoted):
        target = PAGES[page].parent / (path or page)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target.name), f"{path}#{anchor}"
    for path in re.findall(
        r"[` ]((?:\.ci|core|docs|examples|plugins|scripts|tests|tools)/[\w./-]*)", text
    ):
        assert (ROOT / path.rstrip(".")).exists(), path


def test_the_readme_lists_every_page():
    linked = re.findall(r"\((?:docs/)?([\w-]+\.md)", prose("README.md"))
    assert set(linked) == set(PAGES) - {"README.md"}


def test_the_tables_list_the_commands_and_the_built_in_steps():
    def rows(page, pattern):
        return re.findall(rf"^\| `{pattern}", prose(page), re.M)

    assert set(rows("usage.md", r"treadle ([\w-]+)")) == set(main.commands)
    fast = load_pipeline("fast")
    names = [entry.name for entry in fast.passes + fast.schedulers]
    assert rows("pipelines.md", r"([\w-]+)` ")[-len(names) :] == names


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_in_the_prose_exist(page):
    for command, rest in re.findall(r"`treadle ([a-z][a-z-]*)([^`]*)`", prose(page)):
        flags = [word for option in main.commands[command].params for word in option.opts]
        assert set(re.findall(r"(?<= )-[\w-]+", rest)) <= set(flags), command
        assert "model.onnx" not in rest or {"--shape", "--input"} & {*rest.split()}, "no input"


@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"api.md"}))
def test_the_names_in_the_prose_exist(page):
    for name in re.findall(r"`(treadle(?:\.\w+)+)", prose(page)):
        pkgutil.resolve_name(name)
