@"%~dp0installer\launch.cmd" install %*
