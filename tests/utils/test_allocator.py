import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc")

# A new process, since free blocks in this one's heap could satisfy the allocation.
PROGRAM = """
import ctypes
from contextlib import suppress
from kgmsa.utils.allocator import retain_freed_memory

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
libc.sbrk.restype = ctypes.c_void_p

def print_block_location():
    address = libc.malloc(2**27)
    print("heap" if address < libc.sbrk(0) else "mmap")
    libc.free(address)

print_block_location()
with suppress(ValueError), retain_freed_memory(trim_on_exit=True):
    with retain_freed_memory():
        print_block_location()
    print_block_location()
    raise ValueError
print_block_location()
"""


@pytest.mark.parametrize(
    "environment, expected",
    [
        ({}, "mmap heap heap mmap"),
        ({"MALLOC_TRIM_THRESHOLD_": "1000000"}, "mmap mmap mmap mmap"),
        ({"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0"}, "heap heap heap heap"),
    ],
)
def test_allocator_is_tuned_only_inside_outermost_context(environment, expected):
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], env=os.environ | environment, text=True
    )
    assert output.split() == expected.split()
