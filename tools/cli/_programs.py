"""A program named on the command line, and the flags of the commands that take one."""

import contextlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from treadle import InputError, Model, ModelError, TreadleError, jit, load
from treadle.diagnosis._expected import named_results
from treadle.diagnosis._front_end import late_cause
from treadle.ir import Array
from treadle.pipeline import TensorInfo, near_match
from treadle.pipeline._config import BUILT_IN
from treadle.plugins.numpy._jit import Function
from treadle.runtime._compiling._compiler import Compiler, Request
from treadle.runtime._compiling._tuning_file import VARIABLE


@contextlib.contextmanager
def tuning_from(name: str) -> Iterator[None]:
    """Name the tuning file in the environment, where the program's own compiles see it too."""
    earlier, os.environ[VARIABLE] = os.environ.get(VARIABLE), name
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[VARIABLE]
        else:
            os.environ[VARIABLE] = earlier


_FLAGS = (
    click.argument("program"),
    click.option("--backend", help="cpu (the default), opencl, cuda, gpu or reference."),
    click.option("--pipeline", help=f"A YAML file, or one of {', '.join(sorted(BUILT_IN))}."),
    click.option(
        "--tuning",
        metavar="FILE",
        expose_value=False,
        callback=lambda context, _, name: name and context.with_resource(tuning_from(name)),
        help="The tuning file, or none.",
    ),
    click.option("--threads", type=int, help="Threads for the cpu backend."),
    click.option("--dynamic", is_flag=True, default=None, help="Compile for symbolic sizes."),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="NAME=FILE.npy|FILE.npz",
        help="An input array or a number, or an archive of several inputs.",
    ),
    click.option(
        "--shape", "shapes", multiple=True, metavar="NAME=1,128", help="An input of made-up values."
    ),
    click.option("--json", "as_json", is_flag=True, help="Print JSON."),
)


def program_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The argument and the flags of every command that takes a program."""
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


@attrs.frozen
class Program:
    """A model or a function, behind one interface."""

    inputs: Sequence[TensorInfo]
    required: Sequence[str]
    run: Callable[[Mapping[str, Any]], dict[str, Array]]
    request: Callable[[Mapping[str, Any]], Request]
    """The graph for these inputs, with its weights."""
    compiler: Compiler
    subject: Model | Function
    locating: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """Gives an error the line of the user's file that it came through."""


def open_program(name: str, **options: Any) -> Program:
    """`model.onnx`, or `file.py:function`. Options that are None keep the function's own."""
    file, _, attribute = name.rpartition(":")
    if name.endswith(".py"):
        raise InputError(f"name a function in the file, as in {name}:FUNCTION")
    if not file.endswith(".py"):
        model = load(name, **options)
        required = [info.name for info in model.inputs]
        return Program(
            model.inputs,
            required,
            lambda feeds: named_results(model.run(feeds)),  # an output may be a list
            model._request,
            model._compiler,
            model,
        )
    function = _import(Path(file), attribute)
    given = {key: value for key, value in options.items() if value is not None}
    compiled = (
        function._with_options(given) if isinstance(function, Function) else jit(function, **given)
    )
    signature = compiled._signature
    named = [
        p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]

    def run(feeds: Mapping[str, Any]) -> dict[str, Array]:
        bound = inspect.BoundArguments(signature, dict(feeds))
        with _locating(Path(file)):
            return named_results(compiled(*bound.args, **bound.kwargs))

    def request(feeds: Mapping[str, Any]) -> Request:
        bound = inspect.BoundArguments(signature, dict(feeds))
        with _locating(Path(file)):
            traced: Request = compiled._request(bound.args, bound.kwargs)
        return traced

    infos = [TensorInfo(parameter.name, None, None) for parameter in named]
    required = [p.name for p in named if p.default is p.empty]
    return Program(
        infos, required, run, request, compiled._compiler(), compiled, lambda: _locating(Path(file))
    )


@contextlib.contextmanager
def timing_compiled_code() -> Iterator[None]:
    """A call that is traced again spends its time in Python, which no kernel's time would show."""
    try:
        yield
    except TreadleError as error:
        if not (cause := late_cause(error)):
            raise
        raise InputError(
            f"{cause}. A call with these inputs leaves the compiled program and is traced again,"
            " so it cannot be timed. Give inputs for which that does not happen."
        ) from None


@contextlib.contextmanager
def _locating(path: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # an exit with 0 would pass for a verdict
        raise _located(error, path) from error


def _located(error: BaseException, path: Path) -> TreadleError:
    """The error, with the line of the user's file that it came through."""
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path.absolute())
    ]
    place = f"{path}:{frames[-1].lineno}: " if frames else ""
    kind = "" if isinstance(error, TreadleError) else f"{type(error).__name__}: "
    traced_place = f"{path.absolute()}:{frames[-1].lineno}: " if frames else ""
    return TreadleError(f"{place}{kind}{str(error).removeprefix(traced_place)}")


def _import(path: Path, attribute: str) -> Callable[..., Any]:
    spec = importlib.util.spec_from_file_location(path.stem, path.absolute())
    if not os.path.isfile(path) or spec is None or spec.loader is None:
        raise ModelError(f"there is no file {path}")
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))  # as `python file.py` does
    sys.modules.setdefault(spec.name, module)
    with _locating(path):
        spec.loader.exec_module(module)
    functions = {name: value for name, value in vars(module).items() if callable(value)}
    if attribute not in functions:
        raise InputError(
            f"{path} has no function {attribute!r}. {near_match(attribute, functions)}"
        )
    return functions[attribute]  # type: ignore[no-any-return]
