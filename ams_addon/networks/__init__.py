"""The networks of the adversarial-robustness literature. Their state keys match RobustBench's checkpoints.

This folder imports only torch and itself, by relative imports, because `ams export` copies it as it is.
"""
