"""Runtime code bundled into exported archives: the loader, image resizing and padding.

It imports only jax, jax's dependencies and, relatively, its own modules. All archives of one format version
share one copy of it in a process, so it must keep loading the archives of earlier releases.
"""
