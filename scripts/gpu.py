"""Run the CUDA tests, racecheck and the benchmark on a GPU machine, in stages of bounded length.

Beforehand, on a machine with a network:   scripts/gpu.sh --gather
Then, on the GPU machine, which needs none:  scripts/gpu.sh OUTPUT [STAGE ...]
"""

import argparse
import contextlib
import dataclasses
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import offline

ROOT = offline.ROOT
PYTHON = sys.executable
GRACE_SECONDS = 25  # the end of a stage's time, in which an interrupted command writes its report
MOST_WORKERS = 12  # each has a CUDA context of its own
LINES_SHOWN = 30
CONFORMANCE = "tests/backends/test_conformance.py"
PASSED, FAILED, OUT_OF_TIME, UNSUPPORTED = "passed", "FAILED", "OUT OF TIME", "NOT SUPPORTED"


class OutOfTimeError(Exception):
    pass


@dataclasses.dataclass
class Stage:
    """Runs the commands of one stage, and adds all that they print to the log."""

    options: argparse.Namespace
    scratch: Path
    deadline: float

    def run(self, *command):
        """Whether the command succeeds."""
        seconds = self.deadline - GRACE_SECONDS - time.monotonic()
        if seconds <= 0:
            raise OutOfTimeError
        path = self.options.output / "log.txt"
        say(f"$ {shlex.join(map(str, command))}", path)
        start = path.stat().st_size
        try:
            with path.open("ab") as log:
                return run_for(seconds, command, log) == 0
        finally:
            lines = path.read_bytes()[start:].decode(errors="replace").splitlines()
            print(*(line[:200] for line in lines[-LINES_SHOWN:]), sep="\n", flush=True)

    def pytest(self, *arguments, backend="cuda", under=()):
        """With --verbose, the log names each test that has ended, even if pytest is killed."""
        command = [*under, PYTHON, "-m", "pytest", "--verbose", "--tb=short", "-rfE"]
        command += ["-p", "no:cacheprovider", "-m", "not download", "--skip-missing-modules"]
        command += ["--continue-on-collection-errors", "--backend", backend]
        if not self.options.emulate:
            command.append("--gpu")
        return PASSED if self.run(*command, *arguments) else FAILED

    def benchmark(self, name, *arguments):
        """The benchmark saves its results after each workload, so a part of them is kept too."""
        device = ["--device", "cuda"]
        if self.options.emulate:
            device = ["--device", "cpu", "--rounds", "1", "--engines", "cuda-emu", "numpy"]
            device += ["torch", "inductor", "torch-treadle"]
        folder = self.scratch / name
        try:
            passed = self.run(PYTHON, "benchmarks/run.py", *device, "--output", folder, *arguments)
        finally:
            with contextlib.suppress(FileNotFoundError):
                say((folder / "workers.log").read_text(), self.options.output / "log.txt", None)
                shutil.copy(folder / "results.json", self.options.output / f"{name}.json")
        return PASSED if passed else FAILED


def say(text, path, echo=sys.stdout):
    with path.open("a") as file:
        print(text, file=file)
    if echo:
        print(text, file=echo, flush=True)


def run_for(seconds, command, log):
    """The exit status. A command that takes longer is interrupted, and killed if it goes on."""
    process = subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        raise OutOfTimeError from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS - 5)
            os.killpg(process.pid, signal.SIGKILL)


def workers():
    return f"--numprocesses={min(len(os.sched_getaffinity(0)), MOST_WORKERS)}"


def smoke(stage):
    """one kernel, and then copies, launches and CuPy's arrays"""
    if shutil.which("nvidia-smi"):
        stage.run("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    backend = "cuda-emu" if stage.options.emulate else "cuda"
    if not stage.run(PYTHON, "-m", "treadle", "doctor", "--backend", backend):
        return FAILED
    return stage.pytest("tests/backends/test_cuda.py", "tests/plugins/test_cuda_arrays.py")


def conformance(stage):
    """the suite that every backend must pass"""
    return stage.pytest(workers(), CONFORMANCE)


def tests(stage):
    """the other tests of the cuda backend"""
    return stage.pytest(workers(), "--ignore", CONFORMANCE)


def torch(stage):
    """CUDA tensors as arguments, and torch.compile"""
    backend = "cpu" if stage.options.emulate else "cuda"  # torch has no tensors on the emulator
    return stage.pytest("tests/torch/test_tensors.py", backend=backend)


def racecheck(stage):
    """barriers, random kernels and networks under compute-sanitizer"""
    sanitizer = ["compute-sanitizer", "--tool", "racecheck", "--error-exitcode", "1"]
    if stage.options.emulate:
        sanitizer = []  # the emulator shows races by running its warps in both orders
    elif not shutil.which(sanitizer[0]):
        return f"{UNSUPPORTED}: compute-sanitizer is not on PATH"
    # This runs none of Treadle's code, so if it fails, the machine is the cause.
    elif not stage.run(*sanitizer, PYTHON, "-c", "import cupy; cupy.cuda.runtime.malloc(1)"):
        return f"{UNSUPPORTED}: compute-sanitizer cannot watch a program here; see log.txt"
    files = CONFORMANCE, "tests/backends/test_networks.py"
    chosen = "test_barriers_ or random_kernels or test_networks"
    return stage.pytest(*files, "-k", chosen, under=sanitizer)


def kernels(stage):
    """the benchmark's kernels"""
    return stage.benchmark("kernels", "--suites", "kernels")


def models(stage):
    """the benchmark's models"""
    encoder = stage.scratch / "encoder.onnx"
    if not (stage.options.models or stage.run(PYTHON, "tests/encoder.py", encoder)):
        return FAILED
    return stage.benchmark("models", "--workloads", *(stage.options.models or [encoder]))


STAGES = {f.__name__: f for f in (smoke, conformance, tests, torch, racecheck, kernels, models)}


def run_stages(options, scratch):
    """Whether all went well. The time that it takes to install counts towards the first stage."""
    started, site, lines, well = time.monotonic(), scratch / "site", [], True
    search_path = filter(None, [str(site), os.environ.get("PYTHONPATH")])
    os.environ.update(PYTHONPATH=os.pathsep.join(search_path), PYTHONUNBUFFERED="1")
    os.environ["TMPDIR"] = str(scratch)  # so that a killed command leaves nothing behind
    offline.install(options.wheels, site)
    chosen = [name for name in STAGES if name in options.stages or not options.stages]
    for name in chosen:
        say(f"==== {name}", options.output / "log.txt")
        try:
            verdict = STAGES[name](Stage(options, scratch, started + options.seconds))
        except OutOfTimeError:
            verdict = f"{OUT_OF_TIME}: log.txt has what it did until then"
        well = well and verdict.startswith((PASSED, UNSUPPORTED))
        place = "on cuda-emu" if options.emulate else "on the GPU"
        lines.append(f"{name:<12}{time.monotonic() - started:4.0f} s {place}  {verdict}")
        say(lines[-1], options.output / "summary.txt", None)
        if name == "smoke" and verdict == FAILED and not options.stages:
            lines.append("No later stage was run. To run one all the same, name it.")
            break
        started = time.monotonic()
    print("==== summary", *lines, sep="\n")
    return well


def absolute(text):
    return Path(text).resolve()


def model(text):
    return absolute(text) if Path(text).exists() else text


def parse_arguments():
    listed = "".join(f"\n  {name:<12} {stage.__doc__}" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser(
        prog="scripts/gpu.sh",
        description=__doc__,
        epilog=f"stages, in the order in which they run:{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("output", nargs="?", type=absolute, metavar="OUTPUT", help="the folder for the results")
    add("stages", nargs="*", metavar="STAGE", help="default: all")
    add("--seconds", type=int, default=480, help="the limit for each stage; default: 480")
    add("--emulate", action="store_true", help="rehearse on cuda-emu, with no GPU")
    add("--models", nargs="+", type=model, help="ONNX files; default: an encoder of MiniLM's size")
    add("--wheels", type=absolute, default=ROOT / "build/wheels", help="default: build/wheels")
    add("--gather", action="store_true", help="download the wheels, and run nothing")
    add("--python-version", default="3.12", help="of the GPU machine; default: 3.12")
    add("--machine", default="x86_64", help="its processor; default: x86_64")
    options = parser.parse_intermixed_args()
    if options.gather == bool(options.output):
        parser.error("give either --gather or a folder for the results")
    if options.output and options.output.name in STAGES and not options.output.exists():
        parser.error(f"give a folder for the results before the stage {options.output.name}")
    for name in set(options.stages).difference(STAGES):
        parser.error(f"there is no stage {name}; choose from {', '.join(STAGES)}")
    if options.seconds <= GRACE_SECONDS:
        parser.error(f"--seconds must be more than the {GRACE_SECONDS} that a stage has to stop in")
    return options


def main():
    options = parse_arguments()
    try:
        if options.gather:
            saved = offline.gather(options.wheels, options.python_version, options.machine)
            size = sum(path.stat().st_size for path in saved) / 2**20
            print(f"Take {options.wheels} to the GPU machine: {len(saved)} wheels, {size:.0f} MiB.")
            return
        options.output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as scratch:
            sys.exit(0 if run_stages(options, Path(scratch)) else 1)
    except subprocess.CalledProcessError:
        advice = f" Run --gather on a machine with a network, and bring {options.wheels} along."
        sys.exit(f"error: pip failed; its message is above.{'' if options.gather else advice}")


if __name__ == "__main__":
    # A job in the background starts with SIGINT ignored, and would pass that on to the commands.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("error: interrupted; the output folder has what was done until then")
