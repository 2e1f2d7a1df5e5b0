"""Small jobs with one planted bug each, and healthy ones that look like them.

A case is a public function that returns the arguments of `train`. A bug's docstring begins with
its code, and `# bug` marks its line. All are model-labelled. Those in the `blind` files were
written without sight of the checks.
"""
