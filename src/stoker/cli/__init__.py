"""The `stoker` commands, one module each. `stoker.args` turns their flags into a Config."""
