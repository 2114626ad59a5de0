"""The helpers of `vllm.utils.network_utils`, with which a trainer names its own address."""

import ipaddress
import os
import socket

import psutil

__all__ = ["get_ip", "get_open_port"]


def get_ip() -> str:
    """VLLM_HOST_IP, or else the first IPv4 address that other machines could reach, or loopback."""
    if host_ip := os.environ.get("VLLM_HOST_IP"):
        return host_ip
    interfaces_up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses:
            if name in interfaces_up and address.family == socket.AF_INET:
                ip = ipaddress.ip_address(address.address)
                if not (ip.is_loopback or ip.is_link_local):
                    return address.address
    return "127.0.0.1"


def get_open_port() -> int:
    """A TCP port that was free a moment ago."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        port: int = probe.getsockname()[1]
    return port
