"""Inter-process communication: channels, heartbeats and the messages between the processes."""
