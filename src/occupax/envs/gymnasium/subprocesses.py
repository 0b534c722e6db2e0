"""Start subprocess environments without `fork`, which is unsafe once JAX has started threads."""

import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec


@contextmanager
def use_spawn_start_method() -> Iterator[None]:
    """Replace multiprocessing's `fork` start method with `spawn` inside this context.

    Workers do not re-import the user's script, so it needs no main guard: Gymnasium pickles the
    script's definitions by value.
    """
    previous_method = multiprocessing.get_start_method(allow_none=True)
    main_module = sys.modules["__main__"]
    if previous_method not in (None, "fork"):
        yield
        return
    # multiprocessing does not re-import a main module whose spec has this name.
    previous_spec = getattr(main_module, "__spec__", None)
    main_module.__spec__ = ModuleSpec("__main__", None)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(previous_method, force=True)
        main_module.__spec__ = previous_spec
