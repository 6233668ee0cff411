"""Making a running process try one system call, under all its own restrictions. Needs root and x86-64."""

import ctypes
import os
import signal
import time

CALLS = {
    "open": 2,
    "close": 3,
    "socket": 41,
    "connect": 42,
    "sendto": 44,
    "fork": 57,
    "execve": 59,
    "kill": 62,
    "setuid": 105,
}
SINGLESTEP, GETREGS, SETREGS, DETACH, SEIZE, INTERRUPT = 9, 12, 13, 17, 0x4206, 0x4207
WAIT_FOR_ANY_THREAD = 0x40000000
SYSCALL_INSTRUCTION = b"\x0f\x05"

# Places in the kernel's `user_regs_struct`.
Registers = ctypes.c_longlong * 27
RAX, ORIG_RAX, RIP, RSP = 10, 15, 16, 19
ARGUMENTS = [14, 13, 12, 7, 9, 8]

libc = ctypes.CDLL(None, use_errno=True)


def ptrace(request: int, pid: int, data: object = None) -> None:
    if libc.ptrace(request, pid, None, data) != 0:
        raise OSError(ctypes.get_errno(), f"ptrace request {request}")


def stop_in_a_call(pid: int, memory: int) -> "ctypes.Array[ctypes.c_longlong]":
    """There it has just passed a `syscall` instruction, which can be used again."""
    registers = Registers()
    while True:
        ptrace(SEIZE, pid)
        ptrace(INTERRUPT, pid)
        os.waitpid(pid, WAIT_FOR_ANY_THREAD)
        ptrace(GETREGS, pid, registers)
        if registers[ORIG_RAX] >= 0 and os.pread(memory, 2, registers[RIP] - 2) == SYSCALL_INSTRUCTION:
            return registers
        ptrace(DETACH, pid)
        time.sleep(0.01)


def call_in(pid: int, call: str, *arguments: int | bytes) -> int:
    """Returns the result, or minus the error number. Bytes are passed by address, with a NUL after them."""
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        saved = stop_in_a_call(pid, memory.fileno())
        try:
            registers = Registers(*saved)
            registers[RAX], registers[ORIG_RAX], registers[RIP] = CALLS[call], -1, saved[RIP] - 2
            unused_stack = saved[RSP] - 256
            for place, argument in zip(ARGUMENTS, arguments, strict=False):
                if isinstance(argument, bytes):
                    unused_stack -= len(argument) + 1
                    os.pwrite(memory.fileno(), argument + b"\0", unused_stack)
                registers[place] = unused_stack if isinstance(argument, bytes) else argument
            ptrace(SETREGS, pid, registers)
            ptrace(SINGLESTEP, pid)
            _, status = os.waitpid(pid, WAIT_FOR_ANY_THREAD)
            assert os.WSTOPSIG(status) == signal.SIGTRAP
            ptrace(GETREGS, pid, registers)
            return int(registers[RAX])
        finally:
            ptrace(SETREGS, pid, saved)
            ptrace(DETACH, pid)
