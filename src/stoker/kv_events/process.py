"""The publisher's process. It owns the ZeroMQ sockets, so subscribers outlast a worker's death."""

import mmap
import socket

import zmq

from stoker import system
from stoker.ipc.channel import Channel, ChannelClosed
from stoker.ipc.child import SupervisorLink
from stoker.ipc.control_messages import PassFd, PublisherReady, StartupInfo
from stoker.ipc.heartbeat import IDLE_TICK_SECONDS, Phase
from stoker.kv_events.messages import ToPublisher
from stoker.kv_events.publisher import ReplicaPublisher


def main(startup: StartupInfo, link: SupervisorLink) -> None:
    """Open the sockets, and publish what the drivers report until the supervisor disconnects."""
    system.set_process_name("stoker-events")
    system.raise_open_file_limit()
    config = startup.config.kv_events
    assert config
    next_numbers = memoryview(mmap.mmap(link.control.take_fd(), 0)).cast("q")
    publishers = [
        ReplicaPublisher(config, replica, next_numbers) for replica in range(len(config.endpoints))
    ]
    link.control.send(PublisherReady(tuple(each.endpoints for each in publishers)))
    drivers: dict[int, Channel[ToPublisher]] = {}  # By replica.
    while True:
        link.heartbeat.set_phase(Phase.SERVING)
        for message in link.control.receive_pending():
            assert isinstance(message, PassFd), message
            if previous := drivers.get(message.peer_id):
                previous.close()
            connection = socket.socket(fileno=link.control.take_fd())
            drivers[message.peer_id] = Channel(connection, ToPublisher)
        for replica, channel in list(drivers.items()):
            try:
                for report in channel.receive_pending():
                    publishers[replica].handle_report(report)
            except ChannelClosed:
                drivers.pop(replica).close()
        poller = zmq.Poller()
        poller.register(link.control.fileno(), zmq.POLLIN)
        for channel in drivers.values():
            poller.register(channel.fileno(), zmq.POLLIN)
        for publisher in publishers:
            publisher.serve_peers()
            for zmq_socket in publisher.sockets:
                poller.register(zmq_socket, zmq.POLLIN)
        poller.poll(int(1000 * IDLE_TICK_SECONDS))
