@"%~dp0installer\launch.cmd" run %*
