@"%~dp0installer\launch.cmd" wheels %*
