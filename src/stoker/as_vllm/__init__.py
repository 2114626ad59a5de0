"""What makes `vllm` lead to Stoker inside `stoker as-vllm`.

`site/` goes first on the program's PYTHONPATH, and `site/bin/` on its PATH. They hold a `vllm`
package, its metadata and a `vllm` command. Child processes inherit both, so nothing is installed.
The metadata is an egg-info directory, because the build leaves any dist-info out of a wheel.
"""

VLLM_VERSION = "0.32.0"  # The release that Stoker follows. The metadata in site/ repeats it.
