"""Dividing a machine's cores among its ranks."""

from msgspec import structs

from stoker import system
from stoker.config import DeviceConfig
from stoker.control import Post


def own_device(device: DeviceConfig, post: Post) -> tuple[DeviceConfig, bool]:
    """This rank's settings, and whether it must share cores with others.

    Cores are in NUMA order, so a rank's lie together, and the memory that it touches is near them.
    """
    if post.threads:
        return structs.replace(device, threads=post.threads, cores=None), False
    if post.neighbours == 1 or post.index is None:
        return device, False
    if device.cores:
        cores, usable = [[core] for core in device.cores], len(device.cores)
    else:
        cores = system.physical_cores()
        usable = max(1, system.usable_cores() - device.reserved_cores)
    threads = device.threads or max(1, usable // post.neighbours)
    if threads * post.neighbours > usable:
        return structs.replace(device, threads=threads), True
    first, stop = (len(cores) * index // post.neighbours for index in (post.index, post.index + 1))
    own = tuple(cpu for core in cores[first:stop] for cpu in core)
    return structs.replace(device, cores=own, threads=threads), False
