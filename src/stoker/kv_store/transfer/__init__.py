"""KV transfer: a decode server's KV store pulls a prompt's blocks from a prefill server's."""
