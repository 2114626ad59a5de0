"""KV blocks beyond the device, as bytes under names. Late, lost or corrupt is only a miss."""
