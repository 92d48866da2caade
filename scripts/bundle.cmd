@"%~dp0installer\launch.cmd" bundle %*
