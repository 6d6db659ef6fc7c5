"""The kernel's means of isolation: namespaces, mounts, loop devices, cgroups and process handles."""
