"""The `jaxhooks-tpu` command: gets Cloud TPUs, and runs a job on all their workers.

The command line is the public surface. Nothing here imports JAX.
"""
