"""The workloads of the ops that have one table or two."""
