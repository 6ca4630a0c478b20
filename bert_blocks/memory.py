"""Keeps the memory of one stage of a long job from adding to that of the next."""

import ctypes
import gc
import platform


def give_back_freed_memory() -> None:
    """glibc keeps what each thread has freed for that thread, unless it is told to return it."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
