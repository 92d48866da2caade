"""A process in a Windows console of its own, with the keyboard and the screen of that console.

A process has one console at most. So this file also runs as a helper, which joins the other's.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from ctypes import wintypes

_CTRL_C = 0
_COLUMNS, _ROWS = 250, 1000


class ConsoleProcess(subprocess.Popen):
    """Ctrl-C stands for both SIGINT and SIGTERM, which a server takes alike."""

    def __init__(self, command, env, **options):
        if command[0] == sys.executable:
            # A venv's python.exe only launches this one, whose pid the tests want.
            command = [sys._base_executable, *command[1:]]
            env = env | {"__PYVENV_LAUNCHER__": sys.executable}
        super().__init__(command, env=env, creationflags=subprocess.CREATE_NO_WINDOW, **options)

    def send_signal(self, number):
        assert number in (signal.SIGINT, signal.SIGTERM)
        with Console(self.pid) as console:
            console.call("press_ctrl_c")

    def terminate(self):
        self.send_signal(signal.SIGTERM)


class Console(subprocess.Popen):
    """The helper. `call` runs a method of `_Joined` in it."""

    def __init__(self, pid):
        super().__init__(
            [sys._base_executable, "-IS", __file__, str(pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            creationflags=subprocess.DETACHED_PROCESS,
        )

    def call(self, *request):
        print(json.dumps(request), file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())


class _Place(ctypes.Structure):  # COORD
    _fields_ = (("column", wintypes.SHORT), ("row", wintypes.SHORT))


class _Screen(ctypes.Structure):  # CONSOLE_SCREEN_BUFFER_INFO
    _fields_ = (("size", _Place), ("cursor", _Place), ("rest", wintypes.WORD * 7))


class _Key(ctypes.Structure):  # an INPUT_RECORD that holds a KEY_EVENT_RECORD
    _fields_ = (
        ("event", wintypes.WORD),
        ("down", wintypes.BOOL),
        ("repeats", wintypes.WORD),
        ("code", wintypes.WORD),
        ("scan_code", wintypes.WORD),
        ("letter", wintypes.WORD),
        ("modifiers", wintypes.DWORD),
    )


def _kernel32(name, *arguments):
    if not getattr(ctypes.windll.kernel32, name)(*arguments):
        raise ctypes.WinError()


def _open(device):
    import _winapi

    access, shared = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE, 3
    return wintypes.HANDLE(
        _winapi.CreateFile(device, access, shared, 0, _winapi.OPEN_EXISTING, 0, 0)
    )


class _Joined:
    def __init__(self, pid):
        _kernel32("AttachConsole", pid)
        self._ignore = ctypes.WINFUNCTYPE(wintypes.BOOL, wintypes.DWORD)(lambda key: True)
        _kernel32("SetConsoleCtrlHandler", self._ignore, True)
        self._keyboard, self._screen = _open("CONIN$"), _open("CONOUT$")
        self._read_to = _Place(0, 0)

    def press_ctrl_c(self):
        _kernel32("GenerateConsoleCtrlEvent", _CTRL_C, 0)

    def has_window(self):
        return bool(ctypes.windll.kernel32.GetConsoleWindow())

    def others(self):
        """The pids of the processes that have this console."""
        pids = (wintypes.DWORD * 64)()
        count = ctypes.windll.kernel32.GetConsoleProcessList(pids, len(pids))
        return [pid for pid in pids[:count] if pid != os.getpid()]

    def enlarge(self):
        """So that no line wraps, and none scrolls away."""
        _kernel32("SetConsoleScreenBufferSize", self._screen, _Place(_COLUMNS, _ROWS))

    def type(self, text):
        for letter in memoryview(text.encode("utf-16-le")).cast("H"):
            code = letter if chr(letter) in "\r\b" else 0  # Enter's and Backspace's are the same
            key = _Key(event=1, down=True, repeats=1, code=code, letter=letter)
            written = ctypes.byref(wintypes.DWORD())
            _kernel32("WriteConsoleInputW", self._keyboard, ctypes.byref(key), 1, written)

    def read_if(self, text):
        """What has been shown since the last read, if this text is in it."""
        _kernel32("GetConsoleScreenBufferInfo", self._screen, ctypes.byref(screen := _Screen()))
        start, end = self._read_to, screen.cursor
        rows = [self._row(row, screen.size.column) for row in range(start.row, end.row + 1)]
        rows = [*(row.rstrip() for row in rows[:-1]), rows[-1][: end.column]]
        shown = "\r\n".join([rows[0][start.column :], *rows[1:]])
        if text not in shown:
            return None
        self._read_to = end
        return shown

    def _row(self, row, columns):
        letters, count = ctypes.create_unicode_buffer(columns), wintypes.DWORD()
        place = _Place(0, row)
        _kernel32(
            "ReadConsoleOutputCharacterW",
            self._screen,
            letters,
            columns,
            place,
            ctypes.byref(count),
        )
        return letters[: count.value]


if __name__ == "__main__":
    joined = _Joined(int(sys.argv[1]))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(joined, method)(*arguments)), flush=True)
