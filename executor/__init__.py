"""The executor: runs tasks on one node, watches its runtimes and reports."""
