"""`stower simulate`: a trace of tasks through the master's and the framework's cores."""
