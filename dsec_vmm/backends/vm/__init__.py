"""Virtual machines: Firecracker and QEMU, on one kernel and one agent."""
