"""Run functions in forked children, which may be killed or have their limits lowered."""

import faulthandler
import multiprocessing
import resource
import warnings

FORK = multiprocessing.get_context("fork")


def in_children(*functions):
    """Run them all at once. The exit status of each: 1 if it raised, or minus a signal."""
    children = [FORK.Process(target=function) for function in functions]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # that this process has threads
        for child in children:
            child.start()
    for child in children:
        child.join(120)
        child.kill()
    return [child.exitcode for child in children]


def limit_file_size(size):
    """Past it a write fails, as on a full disk; or it kills, if SIGXFSZ is not ignored."""
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
