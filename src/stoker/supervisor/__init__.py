"""The supervisor, which starts, monitors, replaces and stops the server's other processes."""
