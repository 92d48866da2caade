// Preloaded in a program that runs under qemu-user, so that the programs it starts do too.
// qemu leaves exec to the kernel, which would run them on the real processor. QEMU is its path.
#include <sys/syscall.h>
#include <unistd.h>

extern "C" int execve(const char* path, char* const* arguments, char* const* variables) noexcept {
  if (access(path, X_OK)) return -1;
  const char* emulated[256] = {QEMU, "-0", arguments[0], path};
  for (int n = 1; arguments[n]; n++) emulated[3 + n] = arguments[n];
  return syscall(SYS_execve, QEMU, emulated, variables);
}

extern "C" int execv(const char* path, char* const* arguments) noexcept {
  return execve(path, arguments, environ);
}

// PyInstaller's launcher starts itself again with this, by its full path.
extern "C" int execvp(const char* path, char* const* arguments) noexcept {
  return execve(path, arguments, environ);
}
