@echo off
rem Finds a Python that is new enough, and runs the installer with it.
setlocal
set candidates="%~dp0..\..\.venv\Scripts\python.exe" py python
if defined VENV set candidates="%VENV%\Scripts\python.exe" py python
if defined PYTHON set candidates="%PYTHON%"
for %%p in (%candidates%) do (
  set found=%%p
  call %%p -c "import sys; sys.exit(sys.hexversion < 0x30B0000)" 2>nul
  if not errorlevel 1 goto run
)
echo Error: cortexlite needs Python 3.11 or newer. Install it, or set PYTHON to its path. 1>&2
exit /b 1

:run
%found% -P "%~dp0__main__.py" %*
exit /b %errorlevel%
