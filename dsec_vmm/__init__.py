"""Sandboxes on this host, under trio, with no node. Only the names listed here are public."""

from dsec_vmm.firecracker_api import open_firecracker_api
from dsec_vmm.network import NetworkSettings
from dsec_vmm.public import Host, Sandbox, open_host

__all__ = ["Host", "NetworkSettings", "Sandbox", "open_firecracker_api", "open_host"]
