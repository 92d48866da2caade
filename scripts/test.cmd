@"%~dp0installer\launch.cmd" test %*
